package roce

import (
	"context"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/goroce/goroce/bth"
	"github.com/goroce/goroce/qp"
)

// A Completion reports the end of a work request. Unless Status is Success,
// only ID, QPN and Op mean anything.
type Completion struct {
	ID uint64
	// Length is the length of the message. A UD receive counts the 40 bytes of
	// the GRH area that precede it in the buffer.
	Length int
	QPN    bth.QPN
	Status Status
	Op     Op

	// The rest is for receives.
	Solicited   bool
	HasImm      bool // Imm is set
	Invalidated bool // the message unbound the window with the key RKey
	Imm         uint32
	RKey        bth.RKey
	SrcQP       bth.QPN    // UD
	SrcAddr     netip.Addr // UD
}

// Err returns nil for Success, and otherwise the Status. [QP.Err] may know more.
func (c Completion) Err() error {
	if c.Status == Success {
		return nil
	}
	return c.Status
}

// A CQ is a completion queue. One that overruns is broken for good, and so is
// each queue pair that then tries to complete work on it.
type CQ struct {
	device *Device
	// passive waiters leave the device alone and may be served a millisecond
	// late. It is set before the CQ is used.
	passive bool

	// Guarded by the engine's lock.
	users   map[*QP]struct{}
	onShard []int
	drivers atomic.Pointer[[]*driver] // those whose shards have users

	mu          sync.Mutex
	ring        []Completion
	head, count int
	urgent      int   // entries that are solicited or errors
	err         error // ErrOverrun or ErrClosed
	// news is whether take would return anything, to spare pollers the lock.
	news    atomic.Bool
	waiters waitList

	emptyPolls atomic.Uint32
}

// CreateCQ returns a completion queue with room for depth completions. That
// should cover all work that is posted and whose completion has not been read,
// unsignalled work too, since a queue pair that fails completes all of it.
func (d *Device) CreateCQ(depth int) (*CQ, error) {
	if depth < 1 || depth > MaxCQDepth {
		return nil, invalid("completion queue depth %d; the range is 1 to %d", depth, MaxCQDepth)
	}
	if d.isClosed() {
		return nil, ErrClosed
	}
	cq := &CQ{device: d, ring: make([]Completion, depth), users: map[*QP]struct{}{}, onShard: make([]int, len(d.drivers))}
	cq.drivers.Store(new([]*driver))
	return cq, nil
}

// Poll fills completions with those that are ready, oldest first, and returns
// how many. It does not block, and it runs the device if none is ready.
func (cq *CQ) Poll(completions []Completion) (int, error) {
	if !cq.news.Load() {
		now := cq.device.link.Now()
		for _, v := range *cq.drivers.Load() {
			v.poll(now)
		}
	}
	if cq.news.Load() {
		return cq.take(completions, false)
	}
	// A caller who polls in a loop may have the only processor.
	const yieldEvery = 64
	if cq.emptyPolls.Add(1)%yieldEvery == 0 && runtime.GOMAXPROCS(0) == 1 {
		runtime.Gosched()
	}
	if cq.device.isClosed() && !cq.news.Load() {
		return 0, ErrClosed
	}
	return 0, nil
}

// Wait is Poll, but blocks until there is at least one completion.
func (cq *CQ) Wait(ctx context.Context, completions []Completion) (int, error) {
	return cq.wait(ctx, completions, false)
}

// WaitSolicited is Wait, but blocks until the queue holds an error or the
// receive of a message sent with [Solicited]. Earlier completions come first.
func (cq *CQ) WaitSolicited(ctx context.Context, completions []Completion) (int, error) {
	return cq.wait(ctx, completions, true)
}

func (cq *CQ) wait(ctx context.Context, completions []Completion, urgentOnly bool) (n int, err error) {
	if len(completions) == 0 {
		return 0, invalid("no room for a completion")
	}
	var drivers []*driver
	if !cq.passive {
		drivers = *cq.drivers.Load()
	}
	if waitErr := cq.device.await(ctx, &cq.waiters, drivers, func() bool {
		if cq.news.Load() {
			n, err = cq.take(completions, urgentOnly)
		}
		return n > 0 || err != nil
	}); waitErr != nil {
		return 0, waitErr
	}
	return n, err
}

func (c *Completion) isUrgent() bool { return c.Solicited || c.Status != Success }

// take reports the queue's error only once the queue is empty.
func (cq *CQ) take(completions []Completion, urgentOnly bool) (int, error) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.count == 0 {
		return 0, cq.err
	}
	if urgentOnly && cq.urgent == 0 && cq.err == nil {
		return 0, nil
	}
	n := min(cq.count, len(completions))
	for i := range n {
		completions[i] = cq.ring[cq.head]
		if completions[i].isUrgent() {
			cq.urgent--
		}
		if cq.head++; cq.head == len(cq.ring) {
			cq.head = 0
		}
	}
	if cq.count -= n; cq.count == 0 && cq.err == nil {
		cq.head = 0 // stay in the part of a deep ring that is in the cache
		cq.news.Store(false)
	}
	return n, nil
}

// cqInlet is the side of a CQ that queue pairs see.
type cqInlet CQ

func (in *cqInlet) Add(c qp.Completion) bool {
	cq := (*CQ)(in)
	cq.mu.Lock()
	if cq.err == nil && cq.count == len(cq.ring) {
		cq.err = ErrOverrun
		cq.device.events.add(Event{Kind: EventCQOverrun, CQ: cq})
	}
	added := cq.err == nil
	if added {
		i := cq.head + cq.count
		if i >= len(cq.ring) {
			i -= len(cq.ring)
		}
		cq.ring[i] = Completion(c)
		if cq.ring[i].isUrgent() {
			cq.urgent++
		}
		if cq.count++; cq.count == 1 {
			cq.news.Store(true)
		}
	}
	cq.mu.Unlock()
	cq.waiters.wake()
	return added
}

// countUser notes that a shard has gained or lost a queue pair that completes
// here. It needs the engine's lock.
func (cq *CQ) countUser(shard, change int) {
	before := cq.onShard[shard]
	if cq.onShard[shard] += change; before > 0 && cq.onShard[shard] > 0 {
		return
	}
	var drivers []*driver
	for i, users := range cq.onShard {
		if users > 0 {
			drivers = append(drivers, cq.device.drivers[i])
		}
	}
	cq.drivers.Store(&drivers)
}

// Close closes the queue pairs that use the CQ. Their flushed work and any
// other completions can still be read; after those comes ErrClosed.
func (cq *CQ) Close() error {
	cq.device.release(func() {
		for q := range cq.users {
			q.destroy()
		}
		cq.users = nil
	})
	cq.mu.Lock()
	cq.err = ErrClosed
	cq.news.Store(true)
	cq.mu.Unlock()
	cq.waiters.wake()
	return nil
}
