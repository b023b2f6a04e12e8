package engine

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/transport"
)

// The method is found at run time, so a changed signature would only be slow.
func TestUDPLinkTakesTrains(t *testing.T) {
	link, err := transport.OpenUDP(transport.UDPConfig{Addr: netip.MustParseAddr("127.0.0.1"), AnyPort: true})
	require.NoError(t, err)
	defer link.Close()
	require.Implements(t, (*TrainQueue)(nil), link.Queues()[0])
}
