package roce

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
)

// A waitList parks goroutines until something changes. It reuses its
// channels, so waiting allocates nothing.
type waitList struct {
	count   atomic.Int32
	mu      sync.Mutex
	waiting []chan struct{}
	spare   []chan struct{}
}

func (l *waitList) join() chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	var c chan struct{}
	if n := len(l.spare); n > 0 {
		c, l.spare = l.spare[n-1], l.spare[:n-1]
	} else {
		c = make(chan struct{}, 1)
	}
	l.waiting = append(l.waiting, c)
	l.count.Add(1)
	return c
}

func (l *waitList) leave(c chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.Index(l.waiting, c)
	l.waiting, l.spare = slices.Delete(l.waiting, i, i+1), append(l.spare, c)
	l.count.Add(-1)
	select {
	case <-c:
	default:
	}
}

// wake wakes all who have joined. It must follow the change that they await.
func (l *waitList) wake() {
	if l.count.Load() == 0 {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, c := range l.waiting {
		signal(c)
	}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// await returns once ready is true. It runs the drivers itself for a moment,
// and then parks on list. With no drivers it parks at once and is served
// whenever the device next runs, which suits waits that are not urgent.
func (d *Device) await(ctx context.Context, list *waitList, drivers []*driver, ready func() bool) error {
	for !ready() {
		if err := ctx.Err(); err != nil {
			return err
		}
		if d.spinFor(ctx, drivers, ready) {
			return nil
		}
		wake := list.join()
		if ready() {
			list.leave(wake)
			return nil
		}
		for _, v := range drivers {
			v.parked.Add(1)
			signal(v.kick)
		}
		var closed bool
		select {
		case <-wake:
		case <-ctx.Done():
		case <-d.done:
			closed = true
		}
		for _, v := range drivers {
			v.parked.Add(-1)
		}
		list.leave(wake)
		if closed {
			if ready() {
				return nil
			}
			return ErrClosed
		}
	}
	return nil
}

// spinFor polls while packets flow. One waiter for each shard is enough.
func (d *Device) spinFor(ctx context.Context, drivers []*driver, ready func() bool) bool {
	if len(drivers) == 0 || !drivers[0].spinning.CompareAndSwap(false, true) {
		return false
	}
	defer drivers[0].spinning.Store(false)
	var spin spinner
	for first := true; ; first = false {
		now, worked := d.link.Now(), first
		for _, v := range drivers {
			worked = v.poll(now) || worked
		}
		if ready() {
			return true
		}
		if !spin.again(now, worked) || worked && ctx.Err() != nil {
			return false
		}
		spin.pause()
	}
}
