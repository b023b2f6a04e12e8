package roce

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"

	"github.com/goroce/goroce/bth"
)

// Dial is [Device.Dial] with nothing but an address. It uses a device on an
// ordinary UDP socket that [Dial] and [Listen] share, and that closes with its
// last connection or listener. To reach another program on the same host over
// IPv4, it takes a spare loopback address.
func Dial(ctx context.Context, address string) (*Conn, error) {
	to, err := resolvePeer(ctx, address)
	var h *hold
	if err == nil {
		h, err = holdToward(to.Addr())
	}
	var c *Conn
	if err == nil {
		c, err = h.device.dial(ctx, to.String(), new(ConnConfig))
	}
	if err != nil {
		h.release()
		return nil, fmt.Errorf("dial %s: %w", address, err)
	}
	c.hold = h
	return c, nil
}

// Listen is [Device.Listen] with nothing but an address, on a shared device as
// for [Dial]. Answer the requests taken with [Listener.Next] before closing it.
func Listen(ctx context.Context, address string) (*Listener, error) {
	at, err := resolve(ctx, address)
	var h *hold
	if err == nil {
		h, err = holdAt(at.Addr())
	}
	if err != nil {
		return nil, fmt.Errorf("listen on %s: %w", address, err)
	}
	if at.Addr().IsValid() {
		address = at.String()
	}
	l, err := h.device.listen(ctx, address, &Listener{hold: h})
	if err != nil {
		h.release()
	}
	return l, err
}

// shared has the devices behind Dial and Listen, by the address that they serve.
// The zero Addr stands for all.
var shared = struct {
	sync.Mutex
	devices map[netip.Addr]*sharedDevice
}{devices: map[netip.Addr]*sharedDevice{}}

type sharedDevice struct {
	device *Device
	addr   netip.Addr
	holds  int
}

// A hold keeps a shared device open. A nil one stands for a device that the
// program opened itself.
type hold struct {
	*sharedDevice
	released bool
}

func (s *sharedDevice) hold() *hold {
	s.holds++
	return &hold{sharedDevice: s}
}

func (h *hold) another() (*hold, error) {
	if h == nil {
		return nil, nil
	}
	shared.Lock()
	defer shared.Unlock()
	if h.holds == 0 {
		return nil, ErrClosed
	}
	return h.hold(), nil
}

func (h *hold) release() {
	if h == nil {
		return
	}
	// The lock also keeps the next device from opening while this has the port.
	shared.Lock()
	defer shared.Unlock()
	if h.released {
		return
	}
	h.released = true
	if h.holds--; h.holds == 0 {
		delete(shared.devices, h.addr)
		h.device.Close()
	}
}

// holdExisting needs the lock.
func holdExisting(addr netip.Addr) *hold {
	for _, key := range [...]netip.Addr{addr, {}} {
		if s := shared.devices[key]; s != nil {
			return s.hold()
		}
	}
	return nil
}

// holdFirstFree opens the first address whose port is free. It needs the lock.
func holdFirstFree(addrs ...netip.Addr) (h *hold, err error) {
	for _, addr := range addrs {
		var d *Device
		if d, err = Open(Config{Addr: addr}); err == nil {
			shared.devices[addr] = &sharedDevice{device: d, addr: addr}
			return shared.devices[addr].hold(), nil
		}
		if !errors.Is(err, syscall.EADDRINUSE) {
			break
		}
	}
	return nil, err
}

func holdAt(addr netip.Addr) (*hold, error) {
	if addr.IsUnspecified() {
		addr = netip.Addr{}
	}
	shared.Lock()
	defer shared.Unlock()
	if h := holdExisting(addr); h != nil {
		return h, nil
	}
	return holdFirstFree(addr)
}

func holdToward(peer netip.Addr) (*hold, error) {
	source, err := sourceToward(peer)
	if err != nil {
		return nil, err
	}
	shared.Lock()
	defer shared.Unlock()
	if !peer.IsLoopback() && source.WithZone("") != peer.WithZone("") {
		if h := holdExisting(source); h != nil {
			return h, nil
		}
		// All addresses if we can, so that the program may listen later.
		return holdFirstFree(netip.Addr{}, source)
	}

	// The peer is on this host, and may be this program.
	if h := holdExisting(peer); h != nil {
		return h, nil
	}
	if !peer.Is4() {
		return nil, errors.New("IPv6 has no spare loopback address for a second program on one host; use IPv4, or Open a device on another address")
	}
	for addr, s := range shared.devices {
		if addr.Is4() && addr.IsLoopback() {
			return s.hold(), nil
		}
	}
	spares := make([]netip.Addr, 4)
	for i := range spares {
		n := random()
		spares[i] = netip.AddrFrom4([4]byte{127, 1 + byte(n)%254, byte(n >> 8), byte(n >> 16)})
	}
	return holdFirstFree(spares...)
}

// sourceToward asks the system which address it would send from. It sends nothing.
func sourceToward(peer netip.Addr) (netip.Addr, error) {
	probe, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(peer, bth.UDPPort)))
	if err != nil {
		return netip.Addr{}, fmt.Errorf("cannot reach %v: %w", peer, err)
	}
	defer probe.Close()
	return probe.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap(), nil
}
