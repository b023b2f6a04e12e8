package verbs

import (
	"context"
	"fmt"
	"net/netip"
	"strconv"
)

// CM is an RDMA-CM connection, or a listener and the first connection that it
// is asked for. It needs an agent built with -DCM.
type CM struct{ object }

// NewCM makes one that neither listens nor connects yet.
func (a *Agent) NewCM() (CM, error) {
	o, _, err := a.create("cm")
	return CM{o}, err
}

// CMEventType is the type of an RDMA-CM event, numbered as in rdma_cma.h.
type CMEventType int

// The types that a connection goes through.
const (
	cmAddrResolved  CMEventType = 0
	cmRouteResolved CMEventType = 2
	CMRequest       CMEventType = 4
	CMRejected      CMEventType = 8
	CMEstablished   CMEventType = 9
	CMDisconnected  CMEventType = 10
	CMTimeWaitExit  CMEventType = 15
)

// CMEvent is an RDMA-CM event.
type CMEvent struct {
	Type    CMEventType
	Status  int // the reason of a rejection, or a negative errno
	Private []byte
}

// Poll returns the next event, if there is one.
func (c CM) Poll() (CMEvent, bool, error) {
	r, err := c.agent.Call("cm_event cm=%d", c.ID)
	status, _ := strconv.Atoi(r["status"])
	return CMEvent{CMEventType(r.Uint("type")), status, r.bytes("hex")}, len(r) > 0, err
}

// Listen listens on an address of the device.
func (c CM) Listen(at netip.AddrPort) error {
	return c.agent.do("cm_listen cm=%d local=%x port=%d", c.ID, at.Addr().As16(), at.Port())
}

// Connect finds the route and sends the request. The answer comes as an event.
func (c CM) Connect(ctx context.Context, from netip.Addr, to netip.AddrPort, private []byte) error {
	err := c.agent.do("cm_resolve cm=%d local=%x gid=%x port=%d", c.ID, from.As16(), to.Addr().As16(), to.Port())
	for event := (CMEvent{Type: cmAddrResolved}); err == nil; event, err = await(ctx, c.Poll) {
		switch event.Type {
		case cmAddrResolved:
		case cmRouteResolved:
			return c.agent.do("cm_connect cm=%d hex=%x", c.ID, private)
		default:
			return fmt.Errorf("the device finds no route to %v: RDMA-CM event %d, status %d", to.Addr(), event.Type, event.Status)
		}
	}
	return err
}

// Accept accepts the request.
func (c CM) Accept(private []byte) error { return c.agent.do("cm_accept cm=%d hex=%x", c.ID, private) }

// Reject refuses the request.
func (c CM) Reject(private []byte) error { return c.agent.do("cm_reject cm=%d hex=%x", c.ID, private) }

// Send posts a SEND of no bytes, which shows the connection's PSN on the wire.
func (c CM) Send() error { return c.agent.do("cm_send cm=%d", c.ID) }

// Disconnect ends the connection, or confirms that the peer has.
func (c CM) Disconnect() error { return c.agent.do("cm_disconnect cm=%d", c.ID) }
