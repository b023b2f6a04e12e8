package conformance

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"github.com/goroce/goroce/conformance/internal/verbs"
	"github.com/goroce/goroce/conformance/lab"
	"github.com/goroce/goroce/transport"
)

// labMTU has room for a packet that is too long for path MTU 4096.
const labMTU = 4400

// Lab boots a kernel in a lab of its own and returns its rxe as a target; ctx
// bounds only the start. [RxeDeviations] has its known failures.
// The suite exchanges Ethernet frames with the guest's NIC directly.
func Lab(ctx context.Context, kernel lab.Kernel, family Family) (target *Target, err error) {
	var undo []func() error
	release := func() (err error) {
		for _, step := range slices.Backward(undo) {
			err = errors.Join(err, step())
		}
		return err
	}
	defer func() {
		if err != nil {
			_ = release() // err says more
		}
	}()

	dir, err := os.MkdirTemp("", "roce-conform-")
	if err != nil {
		return nil, err
	}
	undo = append(undo, func() error { return os.RemoveAll(dir) })
	socket := filepath.Join(dir, "frames")
	l, err := lab.Start(ctx, lab.Config{Kernels: []lab.Kernel{kernel}, MTU: labMTU, FrameSocket: socket})
	if err != nil {
		return nil, err
	}
	undo = append(undo, l.Close)
	guest := l.Guests()[0]
	path := transport.Path{Src: l.Host().IPv4(), Dst: guest.IPv4()}
	if family == IPv6 {
		path = transport.Path{Src: l.Host().IPv6(), Dst: guest.IPv6()}
	}
	link, err := transport.DialFrames(socket, transport.FrameConfig{Addrs: []netip.Addr{path.Src}, HardwareAddr: l.Host().MAC(), MTU: labMTU})
	if err != nil {
		return nil, err
	}
	undo = append(undo, link.Close)
	agent, err := startAgent(ctx, func(life context.Context) (*verbs.Agent, error) { return verbs.StartInLab(life, guest) })
	if err != nil {
		return nil, err
	}
	if target, err = verbsTarget(agent, link, path); err != nil {
		return nil, err
	}
	undo = append(undo, target.close)
	target.name, target.close = "rxe of Linux "+string(kernel), release
	return target, nil
}
