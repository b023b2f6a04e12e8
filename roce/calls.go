package roce

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
)

const (
	defaultMaxMessage   = 64 << 10
	defaultReceiveDepth = 16
	// callID marks the work of blocking calls; the rest of an ID numbers it.
	callID = 1 << 63
)

var errOwnQP = invalid("this connection is on the caller's own queue pair; post work there")

// calls is what a connection's blocking calls share. No goroutine serves it:
// whoever waits reads the completions, for all.
type calls struct {
	qp           *QP
	sends, recvs *CQ
	closed       atomic.Bool

	// Work completes in order and all fails after the first failure, so three
	// counts tell every call's fate.
	sendMu                      sync.Mutex
	posted, finished, succeeded uint64
	// Every completion wakes all who wait for one, so callers for whom the send
	// queue has no room wait here instead.
	places chan struct{}

	recvMu     sync.Mutex
	inbox      []byte
	maxMessage int
	oldest     [1]Completion // read from the CQ and, if held, not yet delivered
	held       bool
}

func newCalls(pd *PD, config *ConnConfig) (_ *calls, err error) {
	k := &calls{maxMessage: cmp.Or(config.MaxMessage, defaultMaxMessage), places: make(chan struct{}, defaultDepth)}
	depth := cmp.Or(config.ReceiveDepth, defaultReceiveDepth)
	if k.sends, err = pd.device.CreateCQ(defaultDepth); err != nil {
		return nil, err
	}
	if k.recvs, err = pd.device.CreateCQ(depth); err != nil {
		return nil, err
	}
	if k.qp, err = pd.CreateQP(QPConfig{SendCQ: k.sends, RecvCQ: k.recvs, RecvDepth: depth}); err != nil {
		return nil, err
	}
	k.inbox = make([]byte, depth*k.maxMessage)
	for slot := range uint64(depth) {
		k.offer(slot)
	}
	return k, nil
}

func (k *calls) close() {
	k.closed.Store(true)
	k.sends.Close()
	k.recvs.Close()
}

func (k *calls) slot(i uint64) []byte { return k.inbox[int(i)*k.maxMessage:][:k.maxMessage] }

func (k *calls) offer(slot uint64) {
	// Only a closed queue pair refuses, which the next call reports.
	_, _ = k.qp.PostRecv(RecvWR{ID: callID | slot, Local: SGE{Data: k.slot(slot)}})
}

// until waits for ready, which runs under mu whenever cq may have news.
func (k *calls) until(ctx context.Context, cq *CQ, mu *sync.Mutex, ready func() bool) error {
	return cq.device.await(ctx, &cq.waiters, *cq.drivers.Load(), func() bool {
		mu.Lock()
		defer mu.Unlock()
		return ready()
	})
}

// reap reads the send completions. It needs sendMu.
func (k *calls) reap() {
	var batch [8]Completion
	for k.sends.news.Load() {
		n, err := k.sends.take(batch[:], false)
		if err != nil {
			k.finished = k.posted
			return
		}
		for _, c := range batch[:n] {
			if c.ID&callID == 0 {
				continue
			}
			if k.finished++; c.Status == Success {
				k.succeeded++
			}
		}
	}
}

// run posts a work request and waits for its end.
func (c *Conn) run(ctx context.Context, wr SendWR) error {
	k := c.calls
	if k == nil {
		return errOwnQP
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	// Until its RTU, a dialler's queue pair might drop what we send.
	if !isDone(c.session.answered) {
		if err := c.session.await(ctx); err != nil {
			return err
		}
	}

	select {
	case k.places <- struct{}{}:
		defer func() { <-k.places }()
	case <-ctx.Done():
		return ctx.Err()
	}

	var number uint64
	var err error
	if waitErr := k.until(ctx, k.sends, &k.sendMu, func() bool {
		if k.reap(); k.posted-k.finished == defaultDepth {
			return false
		}
		number, wr.ID = k.posted, callID|k.posted
		if _, err = k.qp.PostSend(wr); err == nil {
			k.posted++
		}
		return true
	}); waitErr != nil {
		return waitErr
	}
	if errors.Is(err, ErrClosed) {
		return c.failure()
	} else if err != nil {
		return err
	}

	var succeeded bool
	if err := k.until(ctx, k.sends, &k.sendMu, func() bool {
		k.reap()
		succeeded = number < k.succeeded
		return number < k.finished
	}); err != nil {
		k.disown(&wr)
		return err
	}
	if !succeeded {
		return c.failure()
	}
	return nil
}

// disown leaves a work request with a buffer of its own. The copy is made
// first, so that a long one does not hold up the device.
func (k *calls) disown(wr *SendWR) {
	var private []byte
	if wr.Op == OpSend || wr.Op == OpWrite {
		private = bytes.Clone(wr.Local.Data)
	} else {
		private = make([]byte, len(wr.Local.Data))
	}
	defer k.qp.qp.Lock().Unlock()
	k.qp.qp.ReplaceBuffer(wr.ID, private)
}

// failure returns why work does not succeed any more.
func (c *Conn) failure() error {
	if c.calls.closed.Load() {
		return ErrClosed
	}
	// Someone may have failed or closed the queue pair behind our back.
	return c.session.close(ErrClosed)
}

// Send sends one message. If the peer has no room for it yet, Send waits. A
// peer that disconnects at once may have had the message even though Send
// fails, because its acknowledgement can be lost.
func (c *Conn) Send(ctx context.Context, message []byte) error {
	return c.run(ctx, SendWR{Op: OpSend, Local: SGE{Data: message}})
}

// Receive copies the next message into buf and returns its length. If buf is too
// short, the error matches [io.ErrShortBuffer] and the message stays. After the
// last message of a peer that has disconnected, the error is [io.EOF].
// Immediate data is dropped, so a WRITE with it arrives as an empty message.
func (c *Conn) Receive(ctx context.Context, buf []byte) (n int, err error) {
	k := c.calls
	if k == nil {
		return 0, errOwnQP
	}
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	var over bool
	if err := k.until(ctx, k.recvs, &k.recvMu, func() bool {
		if !k.held && k.recvs.news.Load() {
			taken, err := k.recvs.take(k.oldest[:], false)
			k.held, over = taken == 1, err != nil
		}
		// A failed receive stays held, for every later call to see.
		if over = over || k.closed.Load() || k.held && k.oldest[0].Status != Success; !over && k.held {
			n, err = k.deliver(buf)
			return true
		}
		return over
	}); err != nil {
		return 0, err
	}
	if over {
		if err = c.failure(); err == ErrDisconnected { //nolint:errorlint // a restarted peer's is no orderly end
			err = io.EOF
		}
		return 0, err
	}
	if s := c.session; !isDone(s.answered) {
		s.heard()
	}
	return n, err
}

// deliver hands over the message that is held. It needs recvMu.
func (k *calls) deliver(buf []byte) (int, error) {
	c := &k.oldest[0]
	slot := c.ID &^ callID
	switch {
	case c.ID&callID == 0 || slot >= uint64(len(k.inbox)/k.maxMessage):
		k.held = false
		return 0, invalid("a message went to a receive that was posted on the connection's queue pair")
	case c.Op != OpRecv:
		c.Length = 0
	case c.Length > len(buf):
		return 0, fmt.Errorf("%w: the next message has %d bytes and the buffer %d", io.ErrShortBuffer, c.Length, len(buf))
	}
	n := copy(buf, k.slot(slot)[:c.Length])
	k.held = false
	k.offer(slot)
	return n, nil
}

// Write stores data at the start of the peer's buffer, without its program
// taking part. A Send that follows tells that program that the data is there.
func (c *Conn) Write(ctx context.Context, to RemoteBuffer, data []byte) error {
	return c.access(ctx, SendWR{Op: OpWrite, Remote: to, Local: SGE{Data: data}})
}

// Read fills buf from the start of the peer's buffer, without its program
// taking part.
func (c *Conn) Read(ctx context.Context, from RemoteBuffer, buf []byte) error {
	return c.access(ctx, SendWR{Op: OpRead, Remote: from, Local: SGE{Data: buf}})
}

// FetchAdd adds delta to the uint64 at the start of the peer's buffer, which
// must be aligned to 8 bytes, and returns the value before.
func (c *Conn) FetchAdd(ctx context.Context, at RemoteBuffer, delta uint64) (uint64, error) {
	return c.atomic(ctx, SendWR{Op: OpFetchAdd, Remote: at, SwapAdd: delta})
}

// CompareSwap replaces the uint64 at the start of the peer's buffer, which must
// be aligned to 8 bytes, with swap if it equals compare. It returns the value before.
func (c *Conn) CompareSwap(ctx context.Context, at RemoteBuffer, compare, swap uint64) (uint64, error) {
	return c.atomic(ctx, SendWR{Op: OpCompareSwap, Remote: at, Compare: compare, SwapAdd: swap})
}

func (c *Conn) atomic(ctx context.Context, wr SendWR) (uint64, error) {
	if wr.Remote.Addr%8 != 0 {
		return 0, invalid("%v at %#x, which is not aligned to 8 bytes", wr.Op, wr.Remote.Addr)
	}
	wr.Local.Data = make([]byte, 8)
	if err := c.access(ctx, wr); err != nil {
		return 0, err
	}
	return binary.NativeEndian.Uint64(wr.Local.Data), nil
}

// access catches here what the peer would answer by ending the connection.
func (c *Conn) access(ctx context.Context, wr SendWR) error {
	if n := len(wr.Local.Data); uint64(n) > wr.Remote.Length {
		return invalid("%v of %d bytes, but the remote buffer has %d", wr.Op, n, wr.Remote.Length)
	}
	return c.run(ctx, wr)
}
