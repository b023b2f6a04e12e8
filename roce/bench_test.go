package roce_test

import (
	"fmt"
	"net/netip"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goroce/goroce/roce"
	"github.com/goroce/goroce/roce/rocetest"
	"github.com/goroce/goroce/transport"
)

// twoUDPHosts returns connected hosts on loopback sockets.
func twoUDPHosts(t testing.TB, config transport.UDPConfig) (a, b *host) {
	config.Addr, config.AnyPort = netip.AddrFrom4([4]byte{127, 0, 0, 1}), true
	a = newHost(t, config.Addr, checked(transport.OpenUDP(config))(t), setup{})
	b = newHost(t, config.Addr, checked(transport.OpenUDP(config))(t), setup{})
	for from, to := range map[*host]*host{a: b, b: a} {
		remote := roce.Endpoint{Addr: to.addr, QPN: to.qp.QPN(), PSN: to.qp.PSN()}
		if err := from.qp.Connect(remote, roce.ConnectOptions{Path: roce.PathOptions{UDPPort: to.dev.Link().Port}}); err != nil {
			t.Fatal(err)
		}
	}
	return a, b
}

// BenchmarkLoopback is for profiling. Figures come from "roce bench".
func BenchmarkLoopback(b *testing.B) {
	for _, c := range []struct {
		op         roce.Op
		size, list int
	}{{roce.OpWrite, 64, 64}, {roce.OpWrite, 65536, 1}, {roce.OpRead, 65536, 1}} {
		b.Run(fmt.Sprint(c.op, c.size), func(b *testing.B) {
			client, server := twoUDPHosts(b, transport.UDPConfig{})
			wrs := make([]roce.SendWR, c.list)
			for i := range wrs {
				wrs[i] = roce.SendWR{Op: c.op, Flags: roce.Unsignalled, Local: sge(noise(c.size))}
			}
			wrs[c.list-1].Flags = 0
			remote := server.register(make([]byte, c.size)).Remote()
			for i := range wrs {
				wrs[i].Remote = remote
			}
			b.SetBytes(int64(c.size))
			b.ResetTimer()
			for posted, done := 0, 0; done < b.N; done += c.list {
				for ; posted < b.N && posted-done < 128; posted += c.list {
					client.post(wrs...)
				}
				client.succeeds()
			}
		})
	}
}

// The cost of a call should not grow with the number of callers.
func BenchmarkCallers(b *testing.B) {
	for _, callers := range []int{128, 5000} {
		b.Run(strconv.Itoa(callers), func(b *testing.B) {
			client, server := rocetest.Pair(b, rocetest.Faults{Delay: 100 * time.Microsecond})
			remote := checked(server.PD().Register(make([]byte, 8), roce.RemoteWrite))(b).Remote()
			var calls atomic.Int64
			var running sync.WaitGroup
			b.ResetTimer()
			for range callers {
				running.Go(func() {
					for data := make([]byte, 8); calls.Add(1) <= int64(b.N); {
						if err := client.Write(b.Context(), remote, data); err != nil {
							b.Error(err)
						}
					}
				})
			}
			running.Wait()
		})
	}
}
