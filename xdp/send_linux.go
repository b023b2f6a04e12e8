package xdp

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/goroce/goroce/bth"
	"github.com/goroce/goroce/transport"
)

// txBatch is how many packets a queue takes between flushes.
const txBatch = 64

// sender is the sending half of a queue.
type sender struct {
	free     []uint32 // slots, the most recently used last
	inFlight []uint8  // for each slot, its chunks that the kernel has
	queued   int      // packets put since the ring was last empty
	unsent   int      // frames not yet published
	id       uint16
	failure  error // why a Put since the last Flush was dropped
	looped   loopback
}

func (s *sender) init(slots int) {
	s.inFlight = make([]uint8, slots)
	for slot := range slots {
		s.free = append(s.free, uint32(slot))
	}
}

// reap frees the slots whose frames have gone.
func (q *queue) reap() {
	c := &q.completion
	end := c.producer.Load()
	if c.index == end {
		return
	}
	for ; c.index != end; c.index++ {
		slot := (*c.at(c.index) - uint64(q.frames)*chunkSize) / slotSize
		if q.inFlight[slot]--; q.inFlight[slot] == 0 {
			q.free = append(q.free, uint32(slot))
		}
	}
	c.consumer.Store(end)
}

func (q *queue) Room() int {
	if len(q.free) < txBatch {
		q.reap()
	}
	return min(len(q.free), txBatch-q.queued)
}

func (q *queue) Put(o *transport.Outgoing) {
	if o.Sent != nil {
		*o.Sent = transport.Datagram{}
	}
	r, _ := o.Route.(*route)
	n := len(o.Header) + len(o.Payload) + int(o.Pad) + bth.ICRCLen
	state := q.link.state.Load()
	switch {
	case r == nil || r.link != q.link:
		q.badRoute.Add(1)
	case n > transport.MaxDatagram:
		q.tooBig.Add(1)
	case q.Room() == 0:
		q.noRoom.Add(1)
	case r.envelope.HeaderLen()+n > state.mtu:
		q.tooBig.Add(1)
		q.failure = fmt.Errorf("send to %s: a packet of %d bytes exceeds the MTU of %d; lower the path MTU or raise the interface's: %w",
			r.Dst, r.envelope.HeaderLen()+n, state.mtu, unix.EMSGSIZE)
	case !state.up && r.hop != nil:
		q.unreachable.Add(1)
		q.failure = q.link.errDown
	default:
		q.build(o, r, n, state)
	}
}

func (q *queue) build(o *transport.Outgoing, r *route, n int, state *nicState) {
	slot := q.free[len(q.free)-1]
	start := q.frames*chunkSize + int(slot)*slotSize
	if n < chunkSize/2-128 {
		start += int(slot) % 16 * 128 // or all would compete for the same cache sets
	}
	e := r.envelope
	if e.Dst.Addr().Is4() {
		q.id++
		e.ID = q.id
	}
	frame := e.AppendHeaders(appendEthernet(q.memory[start:start], r.hop.use(), state.mac, q.link.nic.vlan, &e), n)
	data := frame[len(frame) : len(frame)+n]
	r.flow.Seed(n, e.ID).Build(data, o.Header, o.Payload, o.SpoilICRC)
	q.queued++

	loops := r.hop == nil || r.multicast && q.link.serves(e.Dst)
	if loops || o.Sent != nil {
		d := transport.Datagram{Envelope: e, Data: data, BadICRC: o.SpoilICRC != 0 || n < bth.BTHLen+bth.ICRCLen}
		if o.Sent != nil {
			*o.Sent = d
		}
		if loops && !q.looped.add(d) {
			q.loopFull.Add(1)
		}
		if r.hop == nil {
			q.loopedOut.Add(1)
			return
		}
	}

	size := len(frame) + n
	if size < minFrameLen {
		clear(frame[size:minFrameLen])
		size = minFrameLen
	}
	q.free = q.free[:len(q.free)-1]
	q.inFlight[slot] = 1
	if size > chunkSize {
		q.tx.push(unix.XDPDesc{Addr: uint64(start), Len: chunkSize, Options: unix.XDP_PKT_CONTD})
		start, size, q.inFlight[slot] = start+chunkSize, size-chunkSize, 2
	}
	q.tx.push(unix.XDPDesc{Addr: uint64(start), Len: uint32(size)})
	q.unsent++
}

func (q *queue) Flush() (pending bool, err error) {
	err, q.failure = q.failure, nil
	if q.unsent > 0 {
		q.tx.producer.Store(q.tx.index)
		q.sent.Add(uint64(q.unsent))
		q.unsent = 0
	}
	if q.queued > 0 && len(q.looped.packets) > 0 {
		q.Wake()
	}
	// In copy mode, a call sends until its budget is spent or a frame is dropped.
	for taken := q.tx.consumer.Load(); taken != q.tx.index && (!q.zeroCopy || q.tx.needsWakeup() || q.link.busyPoll); {
		q.sendCalls.Add(1)
		errno := q.kick(unix.SYS_SENDTO)
		switch errno {
		case 0, unix.EAGAIN, unix.ENOBUFS:
		case unix.EBUSY:
			if !q.zeroCopy {
				q.sendFailed.Add(1)
			}
		case unix.ENETDOWN, unix.ENXIO:
			err = q.link.errDown
		default:
			err = fmt.Errorf("send on %s: %w", q.link.nic.name, errno)
		}
		before := taken
		if taken = q.tx.consumer.Load(); taken == before || q.zeroCopy {
			break
		}
	}
	q.reap()
	pending = q.tx.consumer.Load() != q.tx.index
	if !pending || q.zeroCopy {
		q.queued = 0
	}
	if pending = pending || len(q.free) == 0; pending {
		q.pushedBack.Add(1)
	}
	return pending, err
}

// A loopback holds the packets that a queue sends to its own link, which the
// interface would not bring back.
type loopback struct {
	packets      []transport.Datagram
	bytes, spare []byte
}

// add keeps a copy of d, if there is room.
func (l *loopback) add(d transport.Datagram) bool {
	const room = defaultFrames * 1100
	if l.bytes == nil {
		l.bytes = make([]byte, 0, room)
	}
	start := len(l.bytes)
	if start+len(d.Data) > room || len(l.packets) == 4*defaultFrames {
		return false
	}
	l.bytes = append(l.bytes, d.Data...)
	d.Data = l.bytes[start:len(l.bytes):len(l.bytes)]
	l.packets = append(l.packets, d)
	return true
}

// take returns the packets. Their bytes last until the next take.
func (l *loopback) take() []transport.Datagram {
	packets := l.packets
	l.packets, l.bytes, l.spare = packets[:0], l.spare[:0], l.bytes
	return packets
}
