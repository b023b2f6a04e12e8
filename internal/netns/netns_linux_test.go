package netns_test

import (
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/goroce/goroce/internal/netns"
	"github.com/goroce/goroce/internal/testenv"
)

func listen(t *testing.T, host netns.Host) (conn *net.UDPConn) {
	require.NoError(t, host.Do(func() (err error) {
		conn, err = net.ListenUDP("udp", &net.UDPAddr{Port: 9})
		return err
	}))
	t.Cleanup(func() { conn.Close() })
	return conn
}

func TestPairCarriesEveryFamilyAtOnce(t *testing.T) {
	pair := testenv.Pair(t, netns.Veth{MTU: 4200, Queues: 4, Segment: true})
	a, b := listen(t, pair.A), listen(t, pair.B)
	require.NoError(t, b.SetDeadline(time.Now().Add(20*time.Second)))
	for _, to := range []netip.Addr{pair.B.IPv4, pair.B.IPv6, pair.B.LinkLocal} {
		require.NoError(t, pair.A.Do(func() error {
			_, err := a.WriteToUDPAddrPort(make([]byte, 4000), netip.AddrPortFrom(to, 9))
			return err
		}))
		n, err := b.Read(make([]byte, 5000))
		require.NoError(t, err, to)
		require.Equal(t, 4000, n)
	}
	for _, host := range []netns.Host{pair.A, pair.B} {
		require.NoError(t, host.Link(netns.Interface, func(link netlink.Link) error {
			require.Equal(t, []int{4200, 4, 4}, []int{link.Attrs().MTU, link.Attrs().NumRxQueues, link.Attrs().NumTxQueues})
			return nil
		}))
	}
}

func TestNoRouteOut(t *testing.T) {
	pair := testenv.Pair(t, netns.Veth{})
	require.Error(t, pair.A.Do(func() error {
		_, err := netlink.RouteGet(net.ParseIP("198.51.100.1"))
		return err
	}))
}

func TestUnprivileged(t *testing.T) {
	ns := testenv.Namespace(t)
	openRaw := func() error {
		conn, err := net.ListenPacket("ip4:udp", "127.0.0.1")
		if err == nil {
			conn.Close()
		}
		return err
	}
	require.ErrorIs(t, ns.DoUnprivileged(openRaw), os.ErrPermission)
	require.NoError(t, ns.Do(openRaw))

	var out strings.Builder
	cmd := netns.Unprivileged(exec.Command("id", "-u"))
	cmd.Stdout = &out
	require.NoError(t, ns.Start(cmd))
	require.NoError(t, cmd.Wait())
	require.Equal(t, "65534\n", out.String())
}

func TestCloseKillsCommands(t *testing.T) {
	ns := testenv.Namespace(t)
	cmd := netns.Unprivileged(exec.Command("sleep", "60"))
	require.NoError(t, ns.Start(cmd))
	require.NoError(t, ns.Close())
	require.ErrorContains(t, cmd.Wait(), "killed")
	require.ErrorIs(t, ns.Do(func() error { return nil }), os.ErrClosed)
	require.ErrorIs(t, ns.Start(exec.Command("true")), os.ErrClosed)
}
