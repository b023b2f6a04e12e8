package conformance

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/goroce/goroce/roce"
)

// selfCM turns the blocking calls of package roce into a program's events.
type selfCM struct {
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
	events  chan cmEvent
	request atomic.Pointer[roce.Request] // the first
	conn    atomic.Pointer[roce.Conn]
}

func newSelfCM(ctx context.Context) *selfCM {
	c := &selfCM{events: make(chan cmEvent)}
	c.ctx, c.cancel = context.WithCancel(ctx)
	return c
}

func (c *selfCM) tell(e cmEvent) {
	select {
	case c.events <- e:
	case <-c.ctx.Done():
	}
}

func (d selfDriver) listen(ctx context.Context, port uint16) (cmProgram, error) {
	listener, err := d.device.Listen(ctx, fmt.Sprintf(":%d", port), roce.ConnConfig{})
	if err != nil {
		return nil, err
	}
	c := newSelfCM(ctx)
	c.running.Go(func() {
		defer listener.Close()
		for {
			request, err := listener.Next(c.ctx)
			if err != nil {
				return
			}
			c.request.CompareAndSwap(nil, request)
			c.tell(cmEvent{kind: cmRequested, private: request.PrivateData()})
		}
	})
	return c, nil
}

func (d selfDriver) dial(ctx context.Context, to netip.AddrPort, private []byte) (cmProgram, error) {
	c := newSelfCM(ctx)
	c.running.Go(func() { c.follow(d.device.Dial(c.ctx, to.String(), roce.ConnConfig{PrivateData: private})) })
	return c, nil
}

func (c *selfCM) accept(private []byte) error {
	c.running.Go(func() { c.follow(c.request.Load().Accept(c.ctx, roce.ConnConfig{PrivateData: private})) })
	return nil
}

// follow reports how a connection begins and ends.
func (c *selfCM) follow(conn *roce.Conn, err error) {
	if rejected, ok := errors.AsType[*roce.RejectedError](err); ok {
		c.tell(cmEvent{cmRejected, rejected.Reason, rejected.PrivateData})
		return
	} else if err != nil {
		c.tell(cmEvent{kind: cmFailed})
		return
	}
	defer conn.Close()
	c.conn.Store(conn)
	c.tell(cmEvent{kind: cmEstablished, private: conn.PrivateData()})
	select {
	case <-conn.Done():
		c.tell(cmEvent{kind: cmDisconnected})
	case <-c.ctx.Done():
	}
}

func (c *selfCM) reject(private []byte) error { return c.request.Load().Reject(private) }
func (c *selfCM) disconnect() error           { return c.conn.Load().Close() }

func (c *selfCM) send() error {
	// The case judges the packet, and may end before it is acknowledged.
	c.running.Go(func() { _ = c.conn.Load().Send(c.ctx, nil) })
	return nil
}

func (c *selfCM) poll() (cmEvent, bool, error) {
	select {
	case e := <-c.events:
		return e, true, nil
	default:
		return cmEvent{}, false, nil
	}
}

func (c *selfCM) close() error {
	c.cancel()
	c.running.Wait()
	return nil
}
