package transport

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
)

// FabricConfig describes a simulated network. The zero value is a perfect one:
// no delay, no limit on rate and no loss, on a virtual clock.
type FabricConfig struct {
	// Seed fixes every random choice.
	Seed uint64
	// RealTime puts the fabric on the wall clock, as a roce.Device needs. In a
	// testing/synctest bubble that is the bubble's clock. Otherwise time stands
	// still between calls of [Fabric.AdvanceTo].
	RealTime bool

	MTU     int // the largest IP packet; zero means 9000
	Queues  int // of each link; zero means 1
	Backlog int // packets that a queue holds for its reader; zero means 4096

	// Delay is the propagation time from one link to another.
	Delay time.Duration
	// Rate is each link's speed in each direction, in bits per second,
	// Ethernet's framing included. Zero is unlimited.
	Rate int64
	// Buffer is how many bytes the switch queues for one link before it drops.
	// Zero means 16 MiB.
	Buffer int
	// The switch marks an ECN-capable packet with a chance that rises from 0,
	// behind a queue of MarkMin bytes, to MarkChance at MarkMax, and is 1 beyond.
	// These are Kmin, Kmax and Pmax of DCQCN. With MarkMax zero it marks nothing.
	MarkMin, MarkMax int
	MarkChance       float64

	// Impairment acts on every packet at the switch.
	Impairment Impairment

	// Hook, if set, sees each packet at the switch, once for each receiver.
	// It runs with the fabric locked: it may call Now, but nothing else of the
	// fabric or its links, and must not keep the Transit or its bytes.
	Hook func(*Transit)
}

// A Fabric is a simulated network: links around one output-queued switch. It
// starts no goroutine and is safe for concurrent use. On the virtual clock,
// the same calls in the same order always give the same results.
type Fabric struct {
	config FabricConfig
	start  time.Time
	clock  atomic.Int64 // the time up to which events have been played

	mu       sync.Mutex
	random   *rand.Rand
	links    []*fabricLink // in order of attachment, so that runs repeat
	byAddr   map[netip.Addr]*fabricLink
	cuts     map[[2]netip.Addr]bool
	inFlight timetable
	pool     parcelPool
	waiting  int // queues in Wait
	transit  Transit
	tally    switchTally
}

// NewFabric returns a fabric with no links.
func NewFabric(config FabricConfig) *Fabric {
	config.MTU = cmp.Or(max(config.MTU, 0), 9000)
	config.Queues = max(config.Queues, 1)
	config.Backlog = cmp.Or(max(config.Backlog, 0), 4096)
	config.Buffer = cmp.Or(max(config.Buffer, 0), 16<<20)
	config.Delay = max(config.Delay, 0)
	f := &Fabric{
		config: config,
		random: rand.New(rand.NewPCG(config.Seed, config.Impairment.Seed)),
		byAddr: map[netip.Addr]*fabricLink{},
		cuts:   map[[2]netip.Addr]bool{},
	}
	if config.RealTime {
		f.start = time.Now()
	}
	return f
}

// Attach plugs in a link that serves the given addresses on UDP port 4791.
// Closing the link frees them.
func (f *Fabric) Attach(addrs ...netip.Addr) (Link, error) {
	if len(addrs) == 0 {
		return nil, errors.New("fabric: a link needs at least one address")
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	l := newFabricLink(f)
	for _, addr := range addrs {
		addr = fabricAddr(addr)
		if !addr.IsValid() || addr.IsUnspecified() || addr.IsMulticast() {
			return nil, fmt.Errorf("fabric: cannot attach at %v: give a unicast address", addr)
		}
		if f.byAddr[addr] != nil {
			return nil, fmt.Errorf("fabric: %v is taken: close its link or choose another address", addr)
		}
		l.addrs = append(l.addrs, addr)
	}
	for _, addr := range l.addrs {
		f.byAddr[addr] = l
	}
	f.links = append(f.links, l)
	return l, nil
}

func fabricAddr(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

// Now returns the time since the fabric was made, which is every link's clock.
func (f *Fabric) Now() time.Duration {
	if f.config.RealTime {
		return time.Since(f.start)
	}
	return f.played()
}

func (f *Fabric) played() time.Duration { return time.Duration(f.clock.Load()) }

// NextEvent returns when a packet next moves or a link that pushed back can
// take more, or [Never]. It may be the present. A driver alternates between
// serving every link and advancing to this time or to a deadline of its own.
func (f *Fabric) NextEvent() time.Duration {
	f.lock()
	defer f.mu.Unlock()
	next := f.inFlight.next()
	for _, l := range f.links {
		if l.resume > f.played() {
			next = min(next, l.resume)
		}
	}
	return next
}

// AdvanceTo moves the virtual clock forward to t and delivers what is due by
// then. It does nothing in real time, or if t is [Never].
func (f *Fabric) AdvanceTo(t time.Duration) {
	if f.config.RealTime || t == Never {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.play(max(t, f.played()))
	f.stirAll()
}

// lock locks the fabric and brings it up to date. In real time nobody drives
// it, so whoever looks moves it along.
func (f *Fabric) lock() {
	f.mu.Lock()
	if f.config.RealTime {
		f.play(f.Now())
	}
}

func (f *Fabric) play(until time.Duration) {
	for f.inFlight.next() <= until {
		f.clock.Store(int64(f.inFlight.next()))
		if p := f.inFlight.take(); p.to == nil {
			f.forward(p)
		} else {
			p.to.deliver(p)
		}
	}
	f.clock.Store(int64(until))
}

// schedule puts a parcel in flight.
func (f *Fabric) schedule(due time.Duration, p *parcel) {
	if f.config.RealTime && due < f.inFlight.next() {
		f.stirAll() // they sleep until what was the first event
	}
	f.inFlight.add(due, p)
}

// stirAll makes every waiting queue look again.
func (f *Fabric) stirAll() {
	if f.waiting == 0 {
		return
	}
	for _, l := range f.links {
		l.stir()
	}
}

// SetImpairment replaces the impairment. Its Seed is not used.
func (f *Fabric) SetImpairment(m Impairment) {
	f.lock()
	defer f.mu.Unlock()
	f.config.Impairment = m
}

// SetRate changes the speed of the link that serves addr. See [FabricConfig].
func (f *Fabric) SetRate(addr netip.Addr, bitsPerSecond int64) error {
	f.lock()
	defer f.mu.Unlock()
	l := f.byAddr[fabricAddr(addr)]
	if l == nil {
		return fmt.Errorf("fabric: no link is attached at %v", addr)
	}
	l.rate = bitsPerSecond
	return nil
}

// Partition makes the switch drop all packets between a and b, both ways,
// until [Fabric.Heal].
func (f *Fabric) Partition(a, b netip.Addr) {
	f.lock()
	defer f.mu.Unlock()
	f.cuts[fabricPair(a, b)] = true
}

// Heal ends a partition between a and b.
func (f *Fabric) Heal(a, b netip.Addr) {
	f.lock()
	defer f.mu.Unlock()
	delete(f.cuts, fabricPair(a, b))
}

func fabricPair(a, b netip.Addr) [2]netip.Addr {
	if a, b = fabricAddr(a), fabricAddr(b); b.Less(a) {
		a, b = b, a
	}
	return [2]netip.Addr{a, b}
}

// Counters returns the switch's counters: forwarded, ecn_marked, duplicated,
// corrupted, reordered, drop_loss, drop_partition, drop_switch_buffer and
// drop_no_receiver. Each link has its own as well.
func (f *Fabric) Counters() map[string]uint64 {
	f.lock()
	defer f.mu.Unlock()
	t := &f.tally
	return map[string]uint64{
		"forwarded":          t.fates[Delivered],
		"ecn_marked":         t.marked,
		"duplicated":         t.duplicated,
		"corrupted":          t.corrupted,
		"reordered":          t.reordered,
		"drop_loss":          t.fates[Lost],
		"drop_partition":     t.fates[Partitioned],
		"drop_switch_buffer": t.fates[Overflowed],
		"drop_no_receiver":   t.fates[Unreachable],
	}
}
