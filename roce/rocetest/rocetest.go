// Package rocetest gives tests RDMA devices and connections on a simulated
// fabric, which needs no socket, port or privilege:
//
//	client, server := rocetest.Pair(t)
//	client, server := rocetest.Pair(t, rocetest.Faults{Loss: 0.05})
//
// Everything is closed when the test ends. It also works inside a
// testing/synctest bubble, where timeouts take no real time.
package rocetest

import (
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/goroce/goroce/roce"
	"github.com/goroce/goroce/transport"
)

// Faults say how the fabric mistreats packets: loss, duplication, corruption,
// reordering and delay.
type Faults = transport.Impairment

// A Network is a simulated fabric. Its methods can cut it or change its faults
// while a test runs.
type Network struct {
	*transport.Fabric
	t     testing.TB
	hosts atomic.Uint32
}

// NewNetwork returns a fabric without devices. It takes at most one Faults.
func NewNetwork(t testing.TB, faults ...Faults) *Network {
	t.Helper()
	f := only(t, faults)
	return &Network{Fabric: transport.NewFabric(transport.FabricConfig{RealTime: true, Seed: f.Seed, Impairment: f}), t: t}
}

func only(t testing.TB, faults []Faults) Faults {
	t.Helper()
	if len(faults) > 1 {
		t.Fatalf("rocetest: got %d Faults; put them all in one", len(faults))
	}
	return append(faults, Faults{})[0]
}

// Device opens a device on the network and returns it with its address: 198.18.0.1
// for the first, and so on upward. For other settings, open one yourself on a link
// from Attach.
func (n *Network) Device() (*roce.Device, netip.Addr) {
	n.t.Helper()
	host := n.hosts.Add(1)
	addr := netip.AddrFrom4([4]byte{198, 18, byte(host >> 8), byte(host)})
	link, err := n.Attach(addr)
	n.must(err)
	device, err := roce.Open(roce.Config{Link: link})
	n.must(err)
	n.t.Cleanup(func() { device.Close() })
	return device, addr
}

// Pair returns the two ends of a connection between two new devices.
func (n *Network) Pair() (client, server *roce.Conn) {
	n.t.Helper()
	ctx := n.t.Context()
	near, _ := n.Device()
	far, addr := n.Device()
	listener, err := far.Listen(ctx, netip.AddrPortFrom(addr, 0).String(), roce.ConnConfig{})
	n.must(err)
	defer listener.Close()

	dialled := make(chan error, 1)
	go func() {
		var err error
		if client, err = near.Dial(ctx, listener.Addr().String(), roce.ConnConfig{}); err != nil {
			listener.Close()
		}
		dialled <- err
	}()
	request, err := listener.Next(ctx)
	if err == nil {
		server, err = request.Accept(ctx, roce.ConnConfig{})
	}
	n.must(<-dialled)
	n.must(err)
	return client, server
}

// Pair returns the two ends of a connection on a network of its own. It takes at
// most one Faults, which begin once the connection is made.
func Pair(t testing.TB, faults ...Faults) (client, server *roce.Conn) {
	t.Helper()
	f := only(t, faults)
	n := NewNetwork(t, Faults{Seed: f.Seed})
	client, server = n.Pair()
	n.SetImpairment(f)
	return client, server
}

func (n *Network) must(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatalf("rocetest: %v", err)
	}
}
