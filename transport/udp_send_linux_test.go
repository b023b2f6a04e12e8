package transport

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestUDPFallsBackWhenSegmentationFails(t *testing.T) {
	addr := netip.MustParseAddr("127.0.0.1")
	l, err := OpenUDP(UDPConfig{Addr: addr, AnyPort: true})
	require.NoError(t, err)
	defer l.Close()
	require.Contains(t, l.Info().Mode, "GSO")
	r, err := l.Route(Path{Dst: addr})
	require.NoError(t, err)
	q := l.Queues()[0].(*udpQueue)
	// The kernel will not segment for a socket that sends no checksums.
	require.NoError(t, unix.SetsockoptInt(q.fd, unix.SOL_SOCKET, unix.SO_NO_CHECK, 1))

	const packets, spoiled = 100, 7
	for range 3 {
		for i := range packets {
			o := Outgoing{Route: r, Header: make([]byte, 12), Payload: []byte{byte(i), 0, 0, 0}}
			if i == spoiled {
				o.SpoilICRC = 1
			}
			q.Put(&o)
		}
		pending, err := q.Flush()
		require.NoError(t, err)
		require.False(t, pending)
		for i, end := 0, l.Now()+20*time.Second; i < packets; {
			require.NoError(t, q.Wait(end))
			require.Less(t, l.Now(), end)
			for _, d := range q.Receive() {
				require.EqualValues(t, i, d.Data[12])
				d.ID = 0 // what a packet sent alone has
				require.Equal(t, i != spoiled, d.Verify(d.Data), "packet %d", i)
				i++
			}
		}
	}
	assert.NotContains(t, l.Info().Mode, "GSO")
}
