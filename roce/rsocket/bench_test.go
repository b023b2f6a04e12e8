package rsocket

import (
	"io"
	"net"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/roce"
)

// onLoopback runs f over a stream between two udp links, and then over TCP.
func onLoopback(b *testing.B, f func(b *testing.B, client, server net.Conn)) {
	b.Run("rsocket", func(b *testing.B) {
		device := func(addr netip.Addr) *roce.Device {
			d, err := roce.Open(roce.Config{Addr: addr})
			require.NoError(b, err)
			b.Cleanup(func() { d.Close() })
			return d
		}
		addr := netip.MustParseAddr("127.0.71.2")
		rig := &fixture{t: b, far: device(addr), near: device(addr.Next())}
		rig.listen(addr)
		client, server := rig.pair()
		f(b, client, server)
	})
	b.Run("tcp", func(b *testing.B) {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(b, err)
		defer listener.Close()
		client, err := net.Dial("tcp", listener.Addr().String())
		require.NoError(b, err)
		defer client.Close()
		server, err := listener.Accept()
		require.NoError(b, err)
		defer server.Close()
		f(b, client, server)
	})
}

func BenchmarkThroughput(b *testing.B) {
	onLoopback(b, func(b *testing.B, client, server net.Conn) {
		const size = 128 << 10
		b.SetBytes(size)
		b.ResetTimer()
		go func() {
			data := make([]byte, size)
			for range b.N {
				_, _ = client.Write(data)
			}
		}()
		buf := make([]byte, size)
		for range b.N {
			_, err := io.ReadFull(server, buf)
			require.NoError(b, err)
		}
		b.StopTimer()
	})
}

func BenchmarkRoundTrip(b *testing.B) {
	onLoopback(b, func(b *testing.B, client, server net.Conn) {
		go func() { _, _ = io.Copy(struct{ io.Writer }{server}, struct{ io.Reader }{server}) }()
		buf := make([]byte, 64)
		for b.Loop() {
			_, err := client.Write(buf)
			require.NoError(b, err)
			_, err = io.ReadFull(client, buf)
			require.NoError(b, err)
		}
	})
}
