package transport

import (
	"net/netip"
	"time"

	"github.com/goroce/goroce/bth"
)

// A Fate is what a fabric's switch does with a packet.
type Fate uint8

// The fates.
const (
	Delivered   Fate = iota // sent on to its link, whose queue may yet be full
	Lost                    // by the impairment or the hook
	Partitioned             // see Fabric.Partition
	Overflowed              // the switch's buffer was full
	Unreachable             // nobody has that address and port
)

var fateNames = [...]string{"delivered", "lost", "partitioned", "overflowed", "unreachable"}

func (f Fate) String() string {
	if int(f) >= len(fateNames) {
		return "unknown fate"
	}
	return fateNames[f]
}

// A Transit is a packet at a fabric's switch, with what is about to happen to
// it. A hook may set Fate to Lost, set Duplicated, put off Arrives, mark
// TrafficClass with [bth.CE], or change the bytes of Data in place. The
// receiving link checks the ICRC afterwards.
type Transit struct {
	bth.Envelope
	Data []byte // the UDP payload, ICRC included

	At      time.Duration // when its last bit left the sender
	Arrives time.Duration // when it reaches the receiver, if Delivered
	Queued  int           // bytes ahead of it in the switch's buffer

	Fate       Fate
	Duplicated bool // it arrives twice
	Corrupted  bool // a bit of Data has been flipped
	Reordered  bool // it is held back
}

type switchTally struct {
	fates                                    [len(fateNames)]uint64
	marked, duplicated, corrupted, reordered uint64
}

const (
	// ethernetFraming is the preamble, header, FCS and gap around an IP packet.
	ethernetFraming = 8 + 14 + 4 + 12
	// fabricCapacity bounds the packets in flight where rates do not.
	fabricCapacity = 1 << 16
)

func (p *parcel) wireLen() int { return ethernetFraming + p.HeaderLen() + len(p.Data) }

// forward takes a packet that has reached the switch to each of its receivers.
func (f *Fabric) forward(p *parcel) {
	dst := p.Dst.Addr()
	var to *fabricLink
	switch {
	case p.Dst.Port() != bth.UDPPort:
	case dst.IsMulticast():
		for _, l := range f.links {
			if l.groups[dst] == 0 {
				continue
			}
			if to != nil {
				f.enqueue(f.pool.hold(&p.Datagram), to)
			}
			to = l
		}
	default:
		to = f.byAddr[dst]
	}
	f.enqueue(p, to)
}

// enqueue settles a packet's fate at one output port; to is nil if it has none.
func (f *Fabric) enqueue(p *parcel, to *fabricLink) {
	now, t := f.played(), &f.transit
	*t = Transit{Envelope: p.Envelope, Data: p.Data, At: now, Fate: Unreachable}
	var portFree time.Duration
	if to != nil {
		portFree = max(now, to.downlinkFree) + to.timeFor(p.wireLen())
		t.Arrives = portFree + f.config.Delay
		t.Queued = to.bytesIn(to.downlinkFree - now)
		t.Fate = f.judge(t, p.wireLen())
	}
	fate := t.Fate
	if f.config.Hook != nil {
		f.config.Hook(t)
	}
	if fate == Delivered && t.Fate != Delivered {
		fate = Lost
	}
	f.tally.fates[fate]++
	if fate != Delivered {
		f.pool.put(p)
		return
	}
	f.tally.count(t, p.TrafficClass)
	to.downlinkFree = portFree
	p.Envelope, p.to = t.Envelope, to
	var twin *parcel
	if t.Duplicated {
		twin = f.pool.hold(&p.Datagram)
		twin.to = to
	}
	f.dispatch(t.Arrives, p)
	if twin != nil {
		f.dispatch(t.Arrives, twin)
	}
}

func (f *Fabric) dispatch(arrives time.Duration, p *parcel) {
	// On the virtual clock even an instant delivery is an event, or a driver
	// could not tell that the receiver has work.
	if now := f.played(); f.config.RealTime && arrives <= now && f.inFlight.next() > now {
		p.to.deliver(p)
	} else {
		f.schedule(max(arrives, now), p)
	}
}

// judge applies partitions, the buffer limit, the impairment and ECN marking.
func (f *Fabric) judge(t *Transit, size int) Fate {
	if len(f.cuts) > 0 && f.cuts[fabricPair(t.Src.Addr(), t.Dst.Addr())] {
		return Partitioned
	}
	if t.Queued > 0 && t.Queued+size > f.config.Buffer || len(f.inFlight.slots) >= fabricCapacity {
		return Overflowed
	}
	h := f.config.Impairment.draw(f.random)
	if h.lost {
		return Lost
	}
	t.Arrives += h.delay
	t.Duplicated, t.Corrupted, t.Reordered = h.duplicated, h.corrupted, h.reordered
	if h.corrupted {
		flipBit(f.random, t.Data)
	}
	if t.TrafficClass&bth.CE != 0 && f.marks(t.Queued) {
		t.TrafficClass |= bth.CE
	}
	return Delivered
}

func (f *Fabric) marks(queued int) bool {
	c := &f.config
	if c.MarkMax <= 0 || queued <= c.MarkMin {
		return false
	}
	return queued > c.MarkMax || f.random.Float64() < c.MarkChance*float64(queued-c.MarkMin)/float64(c.MarkMax-c.MarkMin)
}

func (s *switchTally) count(t *Transit, sentWith bth.TrafficClass) {
	if t.TrafficClass&bth.CE == bth.CE && sentWith&bth.CE != bth.CE {
		s.marked++
	}
	if t.Duplicated {
		s.duplicated++
	}
	if t.Corrupted {
		s.corrupted++
	}
	if t.Reordered {
		s.reordered++
	}
}

// fabricFlow picks one of n queues for a flow, as a NIC's receive hash does.
func fabricFlow(src netip.AddrPort, n int) int {
	if n == 1 {
		return 0
	}
	hash := uint32(src.Port())
	for _, b := range src.Addr().As16() {
		hash = hash*31 + uint32(b)
	}
	hash = (hash ^ hash>>16) * 0x9E3779B1
	return int(hash >> 16 % uint32(n))
}
