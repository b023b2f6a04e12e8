package hostnet

import (
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Join returns a new, unbound UDP socket that is a member of a multicast
// group. While it is open, the host announces the group and its interfaces
// let the group's frames in.
func (h *Host) Join(group netip.Addr) (fd int, err error) {
	indexes, err := h.GroupInterfaces(group)
	if err != nil {
		return -1, err
	}
	err = h.Do(func() (err error) {
		fd, err = unix.Socket(Family(group), unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return -1, fmt.Errorf("join %s: %w", group, err)
	}
	joined := false
	for _, index := range indexes {
		if group.Is4() {
			err = unix.SetsockoptIPMreqn(fd, unix.SOL_IP, unix.IP_ADD_MEMBERSHIP, &unix.IPMreqn{Multiaddr: group.As4(), Ifindex: int32(index)})
		} else {
			err = unix.SetsockoptIPv6Mreq(fd, unix.SOL_IPV6, unix.IPV6_JOIN_GROUP, &unix.IPv6Mreq{Multiaddr: group.As16(), Interface: uint32(index)})
		}
		joined = joined || err == nil
	}
	if !joined {
		unix.Close(fd)
		return -1, fmt.Errorf("join %s: %w", group, err)
	}
	return fd, nil
}
