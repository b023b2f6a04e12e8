// Package netns makes private network namespaces for tests, benchmarks and
// the lab. They have no name and no route out, and only this process holds
// them, so they vanish with it however it ends. It needs root on Linux.
package netns

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"strings"
)

// Interface names both ends of a Pair's veth.
const Interface = "eth0"

// Nobody is the user and group that Unprivileged commands run as.
const Nobody = 65534

// Veth describes a veth pair. The zero value is MTU 1500 and one queue.
type Veth struct {
	MTU    int
	Queues int
	// Segment splits GSO batches before they cross, as a real wire would, so
	// that the far side's filters and captures see single packets.
	Segment bool
}

// Host is a namespace with one addressed interface.
type Host struct {
	*Namespace
	IPv4, IPv6 netip.Addr
	LinkLocal  netip.Addr // with Interface as its zone
}

// Numbered returns the addresses of host n: 192.0.2.n, 2001:db8::n, and the
// link-local address that follows from MAC(n).
func Numbered(ns *Namespace, n byte) Host {
	return Host{
		Namespace: ns,
		IPv4:      netip.AddrFrom4([4]byte{192, 0, 2, n}),
		IPv6:      netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 15: n}),
		LinkLocal: netip.AddrFrom16([16]byte{0xfe, 0x80, 11: 0xff, 12: 0xfe, 15: n}).WithZone(Interface),
	}
}

// MAC returns the Ethernet address of host n.
func MAC(n byte) []byte { return []byte{0x02, 0, 0, 0, 0, n} }

// Pair is hosts 1 and 2 on the two ends of a veth pair.
type Pair struct{ A, B Host }

// NewPair makes two namespaces and joins them. The addresses are usable at once.
func NewPair(veth Veth) (*Pair, error) {
	a, err := New()
	if err != nil {
		return nil, err
	}
	b, err := New()
	if err != nil {
		return nil, errors.Join(err, a.Close())
	}
	pair := &Pair{Numbered(a, 1), Numbered(b, 2)}
	if err := pair.join(veth); err != nil {
		return nil, errors.Join(err, pair.Close())
	}
	return pair, nil
}

func (p *Pair) join(veth Veth) error {
	if err := Connect(p.A.Namespace, Interface, p.B.Namespace, Interface, veth); err != nil {
		return err
	}
	if err := errors.Join(p.A.Address(1), p.B.Address(2)); err != nil {
		return err
	}
	return errors.Join(p.A.AwaitUp(Interface), p.B.AwaitUp(Interface))
}

// Close ends both namespaces and the commands in them.
func (p *Pair) Close() error { return errors.Join(p.A.Close(), p.B.Close()) }

// Run runs a program in the namespace and returns all that it printed.
func (ns *Namespace) Run(ctx context.Context, name string, args ...string) (string, error) {
	var out bytes.Buffer
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Stdout, cmd.Stderr = &out, &out
	err := ns.Start(cmd)
	if err == nil {
		err = cmd.Wait()
	}
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", strings.Join(cmd.Args, " "), err, bytes.TrimSpace(out.Bytes()))
	}
	return out.String(), err
}
