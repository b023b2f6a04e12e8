package transport

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/goroce/goroce/bth"
	"github.com/goroce/goroce/internal/hostnet"
)

// UDPConfig describes a udp link. The zero value serves port 4791 on every
// address of the host.
type UDPConfig struct {
	// Addr is the one local address to serve. If it is unset or unspecified,
	// the link serves every address of both families.
	//
	// Two links cannot serve one address and port, with one exception that
	// lets both ends run on one host: a link on a spare loopback address,
	// 127.0.0.2 or above, may open after one that serves every address.
	Addr netip.Addr
	// Port is the port to receive on; zero means 4791.
	Port uint16
	// AnyPort takes a free port in place of Port. [Info] tells which.
	AnyPort bool
	// Interface, if set, confines the link to one interface.
	Interface string
	// Queues is the number of sockets; zero means one. The kernel spreads
	// flows over them by address and port. The portable link has one queue.
	Queues int
	// NoOffload turns segmentation and receive offload off, so that firewalls
	// and captures see each packet by itself. It is several times slower.
	NoOffload bool
	// Portable asks on Linux for the plain link that other systems get.
	Portable bool
}

// maxQueues is far above the cores that one device can use.
const maxQueues = 256

// OpenUDP opens a link on ordinary UDP sockets, which needs no privilege.
//
// Such a socket neither sets nor shows the IPv4 ID, which the ICRC covers. The
// link predicts the IDs that Linux sends, and recovers those it receives from
// the ICRC, which leaves 16 bits to check an IPv4 packet. On other systems,
// IPv4 packets pass the ICRC check of another udp link only.
//
// If the port is taken, the error matches [syscall.EADDRINUSE].
func OpenUDP(cfg UDPConfig) (Link, error) {
	if cfg.Queues < 0 || cfg.Queues > maxQueues {
		return nil, fmt.Errorf("udp link: %d queues: ask for 1 to %d", cfg.Queues, maxQueues)
	}
	cfg.Queues = max(cfg.Queues, 1)
	cfg.Port = choosePort(cfg.Port, cfg.AnyPort)
	host, err := hostnet.Open(cfg.Addr, cfg.Interface)
	if err != nil {
		return nil, fmt.Errorf("udp link: %w", err)
	}
	open := openSystemUDP
	if cfg.Portable {
		open = openPortableUDP
	}
	link, err := open(host, cfg)
	if err != nil {
		host.Close()
		return nil, fmt.Errorf("udp link: %w", err)
	}
	return link, nil
}

// choosePort returns the port to bind, with zero for any.
func choosePort(port uint16, anyPort bool) uint16 {
	switch {
	case anyPort:
		return 0
	case port == 0:
		return bth.UDPPort
	}
	return port
}

// inUse reports whether a bind failed because the port is taken.
func inUse(err error) bool {
	const wsaeaddrinuse = syscall.Errno(10048) // Windows has its own number
	return errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, wsaeaddrinuse)
}

// bindError explains a failed bind.
func bindError(addr netip.Addr, port uint16, err error) error {
	where := "every address"
	if addr.IsValid() {
		where = addr.String()
	}
	switch {
	case inUse(err) && port == bth.UDPPort:
		return fmt.Errorf("cannot take UDP port %d on %s: %w. Another RoCE program has it, or kernel rxe, which holds it on all addresses: "+
			"stop that program, remove rxe ('rdma link delete rxe0; modprobe -r rdma_rxe'), or use another local address, network namespace or UDP port",
			port, where, syscall.EADDRINUSE)
	case inUse(err):
		return fmt.Errorf("cannot take UDP port %d on %s: %w. Stop the program that has it, or use another local address or UDP port",
			port, where, syscall.EADDRINUSE)
	case errors.Is(err, syscall.EACCES):
		return fmt.Errorf("cannot take UDP port %d: %w. Use a port above 1023", port, err)
	}
	return fmt.Errorf("cannot take UDP port %d on %s: %w", port, where, err)
}
