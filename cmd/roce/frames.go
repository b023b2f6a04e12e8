package main

import (
	"errors"
	"net"
	"net/netip"

	"github.com/spf13/cobra"

	"github.com/goroce/goroce/internal/tools/device"
	"github.com/goroce/goroce/transport"
)

// frameFlags choose a link that exchanges Ethernet frames with a simulator.
type frameFlags struct {
	socket, listen, tap string
	config              transport.FrameConfig
}

// add adds the flags to a command that has --link.
func (f *frameFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.socket, "frame-socket", "", "exchange Ethernet frames on the Unix socket at this `path`, in QEMU's stream framing")
	flags.StringVar(&f.listen, "frame-listen", "", "the same, but make the socket at this `path` and let the simulator connect")
	flags.StringVar(&f.tap, "tap", "", "exchange Ethernet frames through the TAP device of this `name`")
	mac := func(name, usage string, to *net.HardwareAddr) {
		flags.Func(name, usage, func(s string) (err error) {
			*to, err = net.ParseMAC(s)
			return err
		})
	}
	mac("local-mac", "with frames, our MAC `address` (default 02:52 and the end of --local-addr)", &f.config.HardwareAddr)
	mac("remote-mac", "with frames, the MAC `address` of a device that does not answer ARP", &f.config.NextHop)
	cmd.MarkFlagsMutuallyExclusive("frame-socket", "frame-listen", "tap", "link")
}

func (f *frameFlags) chosen() bool { return f.socket+f.listen+f.tap != "" }

// open opens the chosen link, without capture or impairment.
func (f *frameFlags) open(o *device.Options) (transport.Link, error) {
	if !o.LocalAddr.IsValid() {
		return nil, unusable(errors.New("a frame link is a station of its own: give it an address with --local-addr"))
	}
	f.config.Addrs, f.config.Port = []netip.Addr{o.LocalAddr}, o.UDPPort
	switch {
	case f.socket != "":
		return transport.DialFrames(f.socket, f.config)
	case f.listen != "":
		return transport.ListenFrames(f.listen, f.config)
	}
	return transport.OpenTAP(f.tap, f.config)
}
