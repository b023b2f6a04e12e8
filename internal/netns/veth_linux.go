package netns

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// prepare sets up the calling thread's new namespace.
func prepare() error {
	// IPv6 addresses are to be usable at once and to outlive a link going
	// down, as IPv4's do. A kernel without IPv6 has no such settings.
	for name, value := range map[string]string{
		"all/accept_dad": "0", "default/accept_dad": "0",
		"default/router_solicitations": "0", "default/keep_addr_on_down": "1",
	} {
		_ = os.WriteFile("/proc/sys/net/ipv6/conf/"+name, []byte(value), 0)
	}
	lo, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	return netlink.LinkSetUp(lo)
}

// Connect joins two namespaces with a veth pair, and leaves both ends down.
func Connect(a *Namespace, aName string, b *Namespace, bName string, veth Veth) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = aName, cmp.Or(veth.MTU, 1500)
	attrs.NumTxQueues, attrs.NumRxQueues = max(veth.Queues, 1), max(veth.Queues, 1)
	link := netlink.NewVeth(attrs)
	link.PeerName = bName
	err := a.Do(func() error {
		return b.withFD(func(fd int) error {
			link.PeerNamespace = netlink.NsFd(fd)
			return netlink.LinkAdd(link)
		})
	})
	if err == nil && veth.Segment {
		err = errors.Join(a.Segment(aName), b.Segment(bName))
	}
	if err != nil {
		return fmt.Errorf("making a veth pair: %w", err)
	}
	return nil
}

// Link runs f inside the namespace on the named interface.
func (ns *Namespace) Link(name string, f func(netlink.Link) error) error {
	return ns.Do(func() error {
		link, err := netlink.LinkByName(name)
		if err == nil {
			err = f(link)
		}
		if err != nil {
			return fmt.Errorf("interface %s: %w", name, err)
		}
		return nil
	})
}

// Segment makes the kernel split GSO batches before the interface sends them.
func (ns *Namespace) Segment(name string) error {
	return ns.Link(name, func(link netlink.Link) error { return netlink.LinkSetGSOMaxSegs(link, 1) })
}

// Address gives Interface the MAC and addresses of host n, and sets it up.
func (ns *Namespace) Address(n byte) error {
	host := Numbered(ns, n)
	return ns.Link(Interface, func(link netlink.Link) error {
		if err := netlink.LinkSetHardwareAddr(link, MAC(n)); err != nil {
			return err
		}
		if err := netlink.LinkSetUp(link); err != nil {
			return err
		}
		// The kernel would add the link-local address itself, but later.
		for _, prefix := range []netip.Prefix{
			netip.PrefixFrom(host.IPv4, 24), netip.PrefixFrom(host.IPv6, 64), netip.PrefixFrom(host.LinkLocal, 64),
		} {
			ip := prefix.Addr()
			addr := &netlink.Addr{
				IPNet: &net.IPNet{IP: ip.AsSlice(), Mask: net.CIDRMask(prefix.Bits(), ip.BitLen())},
				Flags: unix.IFA_F_NODAD,
			}
			if err := netlink.AddrReplace(link, addr); err != nil {
				return fmt.Errorf("adding %v: %w", prefix, err)
			}
		}
		return nil
	})
}

// AwaitUp waits until the interface carries traffic: the kernel notices a
// carrier some time after both ends are up, and drops what is sent before.
func (ns *Namespace) AwaitUp(name string) error {
	return ns.Do(func() error {
		for end := time.Now().Add(20 * time.Second); time.Now().Before(end); time.Sleep(2 * time.Millisecond) {
			link, err := netlink.LinkByName(name)
			if err != nil || link.Attrs().OperState == netlink.OperUp {
				return err
			}
		}
		return fmt.Errorf("interface %s did not come up", name)
	})
}
