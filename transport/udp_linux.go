package transport

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goroce/goroce/internal/hostnet"
	"github.com/goroce/goroce/internal/poller"
)

// udpLink is the udp link on Linux.
type udpLink struct {
	hostLink
	sockets []*udpQueue
	backlog int
	gro     bool
	// segments is the most packets in one send; 1 once segmentation has failed.
	segments atomic.Int32
	groups   udpGroups

	mu       sync.Mutex
	closed   bool
	overflow uint64 // the kernel's drops on sockets that are now closed
}

// A udpQueue is one socket.
type udpQueue struct {
	link   *udpLink
	fd     int
	poller *poller.Poller
	socketCounters
	udpSender
	udpReceiver
}

func (q *udpQueue) Wait(deadline time.Duration) error { return q.poller.Wait(deadline) }
func (q *udpQueue) Wake()                             { q.poller.Wake() }

func openSystemUDP(host *hostnet.Host, cfg UDPConfig) (Link, error) {
	l := &udpLink{hostLink: hostLink{host: host, port: cfg.Port}, gro: !cfg.NoOffload}
	fds, port, err := bindUDP(host, cfg.Port, cfg.Queues, l.configure)
	if err != nil {
		return nil, err
	}
	l.port = port
	l.segments.Store(1)
	if !cfg.NoOffload && setOptions(fds[0], sockopt{unix.SOL_UDP, unix.UDP_SEGMENT, 0}) == nil {
		l.segments.Store(maxSegments)
	}
	for _, fd := range fds {
		q := &udpQueue{link: l, fd: fd}
		l.sockets, l.queues = append(l.sockets, q), append(l.queues, q)
		if err == nil {
			q.udpSender.init()
			q.udpReceiver.init(l.gro)
			q.poller, err = poller.New(fd)
		}
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	l.sockets[0].groups = &l.groups
	return l, nil
}

// configure sets the options of a socket that is about to be bound to addr.
func (l *udpLink) configure(fd int, addr netip.Addr) error {
	l.backlog = growBuffers(fd)
	// With DF set, an unconnected socket numbers each send's packets from ID 0.
	options := []sockopt{
		{unix.SOL_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO},
		{unix.SOL_IP, unix.IP_TTL, defaultHopLimit},
		{unix.SOL_IP, unix.IP_MULTICAST_TTL, defaultHopLimit},
	}
	if addr.Is6() {
		options = append(options,
			sockopt{unix.SOL_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_DO},
			sockopt{unix.SOL_IPV6, unix.IPV6_UNICAST_HOPS, defaultHopLimit},
			sockopt{unix.SOL_IPV6, unix.IPV6_MULTICAST_HOPS, defaultHopLimit},
			sockopt{unix.SOL_IPV6, unix.IPV6_AUTOFLOWLABEL, 0})
	}
	l.gro = l.gro && setOptions(fd, sockopt{unix.SOL_UDP, unix.UDP_GRO, 1}) == nil
	return setOptions(fd, append(options, receiveOptions(addr)...)...)
}

// receiveOptions make a socket bound to addr tell all it can of the IP header.
func receiveOptions(addr netip.Addr) []sockopt {
	options := []sockopt{
		{unix.SOL_IP, unix.IP_RECVTOS, 1},
		{unix.SOL_IP, unix.IP_RECVTTL, 1},
		{unix.SOL_IP, unix.IP_MULTICAST_ALL, 0},
	}
	packetInfo := sockopt{unix.SOL_IP, unix.IP_PKTINFO, 1}
	if addr.Is6() {
		packetInfo = sockopt{unix.SOL_IPV6, unix.IPV6_RECVPKTINFO, 1} // covers IPv4 too
		options = append(options,
			sockopt{unix.SOL_IPV6, unix.IPV6_RECVTCLASS, 1},
			sockopt{unix.SOL_IPV6, unix.IPV6_RECVHOPLIMIT, 1},
			sockopt{unix.SOL_IPV6, ipv6FlowInfo, 1},
			sockopt{unix.SOL_IPV6, unix.IPV6_MULTICAST_ALL, 0},
			sockopt{unix.SOL_UDP, unix.UDP_NO_CHECK6_RX, 1}) // rxe sends no checksum
	}
	if addr.IsUnspecified() {
		options = append(options, packetInfo)
	}
	return options
}

// bindUDP binds n sockets to the host's address and one port, which it returns.
func bindUDP(host *hostnet.Host, port uint16, n int, configure func(fd int, addr netip.Addr) error) (fds []int, _ uint16, err error) {
	defer func() {
		if err != nil {
			for _, fd := range fds {
				unix.Close(fd)
			}
		}
	}()
	addr := host.Addr
	if !addr.IsValid() {
		addr = netip.IPv6Unspecified()
	}
	// Two sockets overlap only if both allow it at the time of the second
	// bind. A spare loopback address allows it only while binding, and the
	// wildcard only afterwards, so no other pair can.
	spare := addr.Is4() && addr.IsLoopback() && addr != netip.AddrFrom4([4]byte{127, 0, 0, 1})
	for len(fds) < n {
		fd, err := unix.Socket(hostnet.Family(addr), unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		if errors.Is(err, unix.EAFNOSUPPORT) && addr == netip.IPv6Unspecified() {
			addr = netip.IPv4Unspecified()
			continue
		}
		if err != nil {
			return fds, 0, fmt.Errorf("open a UDP socket: %w", err)
		}
		fds = append(fds, fd)
		// The first socket shares the port only once it has it, so that it
		// never joins another process's group.
		before := []sockopt{
			{unix.SOL_SOCKET, unix.SO_REUSEADDR, flag(spare && port != 0)},
			{unix.SOL_SOCKET, unix.SO_REUSEPORT, flag(len(fds) > 1)},
		}
		if addr.Is6() {
			before = append(before, sockopt{unix.SOL_IPV6, unix.IPV6_V6ONLY, 0})
		}
		if addr.IsUnspecified() && host.Index != 0 {
			before = append(before, sockopt{unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, host.Index})
		}
		if err := errors.Join(setOptions(fd, before...), configure(fd, addr)); err != nil {
			return fds, 0, err
		}
		if err := unix.Bind(fd, hostnet.Sockaddr(addr, port, host.Index)); err != nil {
			return fds, 0, bindError(host.Addr, port, err)
		}
		local, err := hostnet.LocalAddr(fd)
		if err == nil {
			err = setOptions(fd,
				sockopt{unix.SOL_SOCKET, unix.SO_REUSEADDR, flag(addr.IsUnspecified())},
				sockopt{unix.SOL_SOCKET, unix.SO_REUSEPORT, flag(n > 1)})
		}
		if err != nil {
			return fds, 0, err
		}
		port = local.Port()
	}
	return fds, port, nil
}

func flag(on bool) int {
	if on {
		return 1
	}
	return 0
}

func (l *udpLink) Info() Info {
	mode := "batched"
	if l.segments.Load() > 1 {
		mode += ", GSO"
	}
	if l.gro {
		mode += ", GRO"
	}
	return l.info("udp", mode, l.backlog)
}

func (l *udpLink) Counters() map[string]uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	m := map[string]uint64{"drop_rx_overflow": l.overflow + l.groups.kernelDrops()}
	for _, q := range l.sockets {
		q.addTo(m)
		if !l.closed {
			m["drop_rx_overflow"] += kernelDrops(q.fd)
		}
	}
	return m
}

func (l *udpLink) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil
	}
	l.closed = true
	l.groups.close()
	var err error
	for _, q := range l.sockets {
		if q.poller != nil {
			err = errors.Join(err, q.poller.Close())
		}
		l.overflow += kernelDrops(q.fd)
		err = errors.Join(err, unix.Close(q.fd))
	}
	l.host.Close()
	return err
}

func (l *udpLink) Join(group netip.Addr) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return net.ErrClosed
	}
	return l.groups.join(l, group.Unmap())
}

func (l *udpLink) Leave(group netip.Addr) error { return l.groups.leave(group.Unmap()) }
