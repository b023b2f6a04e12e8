package xdp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// settleTime gathers a burst of changes into one refresh.
	settleTime = 5 * time.Millisecond
	// remindEvery is how often the kernel hears which neighbours are in use.
	remindEvery = time.Second
)

// watch reads the interface's state and starts following its changes.
func (l *link) watch() error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err == nil {
		l.events = os.NewFile(uintptr(fd), "netlink")
		err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_LINK | unix.RTMGRP_NEIGH |
			unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE})
	}
	if err != nil {
		return fmt.Errorf("listen for changes of the network: %w", err)
	}
	l.state.Store(new(nicState))
	if err := l.readState(); err != nil {
		return err
	}
	l.watcher.Go(l.follow)
	return nil
}

func (l *link) follow() {
	buffer := make([]byte, 1<<16)
	for stale := false; ; {
		changed, open := l.awaitChange(buffer)
		if !open {
			return
		}
		hops := l.hops.live()
		if stale = stale || changed; !stale && len(hops) == 0 {
			continue
		}
		// What fails keeps its last known value until the next change.
		_ = l.host.Do(func() error {
			if stale {
				stale = l.readState() != nil
				for _, h := range hops {
					_ = l.findGateway(h)
				}
			}
			return l.findNeighbours(hops)
		})
	}
}

// awaitChange returns after a burst of notices, or remindEvery without one. It
// reports whether more than the neighbour table has changed.
func (l *link) awaitChange(buffer []byte) (changed, open bool) {
	deadline := time.Now().Add(remindEvery)
	for {
		if l.events.SetReadDeadline(deadline) != nil {
			return false, false
		}
		n, err := l.events.Read(buffer)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return changed, true
		}
		notices, _ := syscall.ParseNetlinkMessage(buffer[:n])
		changed = changed || err != nil || // ENOBUFS: notices were lost
			slices.ContainsFunc(notices, func(m syscall.NetlinkMessage) bool {
				return m.Header.Type != unix.RTM_NEWNEIGH && m.Header.Type != unix.RTM_DELNEIGH
			})
		if soon := time.Now().Add(settleTime); soon.Before(deadline) {
			deadline = soon
		}
	}
}

// readState refreshes the state, and the addresses that the program takes.
func (l *link) readState() error {
	old := l.state.Load()
	next := *old
	defer l.state.Store(&next)
	device, err := netlink.LinkByIndex(l.host.Index)
	if err != nil {
		next.up = false
		return fmt.Errorf("look up the interface: %w", err)
	}
	attrs := device.Attrs()
	next.up, next.mtu = attrs.Flags&net.FlagUp != 0, min(attrs.MTU, l.maxMTU)
	copy(next.mac[:], attrs.HardwareAddr)

	addrs := []netip.Addr{l.host.Addr}
	if !l.host.Addr.IsValid() {
		list, err := netlink.AddrList(device, netlink.FAMILY_ALL)
		if err != nil {
			return fmt.Errorf("list the addresses of %s: %w", attrs.Name, err)
		}
		addrs = nil
		for _, a := range list {
			if addr, ok := netip.AddrFromSlice(a.IP); ok {
				addrs = append(addrs, addr.Unmap())
			}
		}
	}
	next.addrs = addrs
	for _, addr := range old.addrs {
		if !slices.Contains(addrs, addr) {
			l.program.release(addr)
		}
	}
	for _, addr := range addrs {
		err = errors.Join(err, l.program.take(addr))
	}
	return err
}
