package device

import (
	"fmt"
	"net/netip"

	"github.com/goroce/goroce/transport"
)

// openAt opens the bare link on one address or, given the zero Addr, on all.
func (o *Options) openAt(addr netip.Addr) (transport.Link, error) {
	if o.Link == Raw || o.Link == XDP {
		return nil, fmt.Errorf("the %s link is not available", o.Link)
	}
	return transport.OpenUDP(transport.UDPConfig{Addr: addr, Port: o.UDPPort, AnyPort: o.AnyPort, Queues: o.Queues, NoOffload: o.NoOffload})
}
