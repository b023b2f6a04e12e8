// Package transport carries RoCEv2 packets between a device and a network.
//
// A [Link] is the whole of a device's view of the world: packets in, packets
// out, and the time. The link writes the IP and UDP headers, and so it also
// computes and checks the ICRC, which covers them. This package has the links
// that need no eBPF, a simulated fabric, and wrappers that impair or capture
// the traffic of any link. Package xdp has the AF_XDP link.
package transport

import (
	"math"
	"net"
	"net/netip"
	"time"

	"github.com/goroce/goroce/bth"
)

// Never is the deadline that does not come.
const Never = time.Duration(math.MaxInt64)

// A Link is an attachment to a network. Its methods are safe for concurrent
// use.
type Link interface {
	// Info describes the link as it is now.
	Info() Info

	// Queues returns the link's queues: at least one, and always the same.
	// Packets of one flow arrive on one queue; any queue can send on any route.
	Queues() []Queue

	// Route prepares for sending along a path. It may block for a few seconds
	// to find the next hop, and fails if there is none or if the families of
	// the addresses differ. The route follows later changes of next hop.
	Route(Path) (Route, error)

	// Join starts the delivery of a multicast group's packets; Leave ends it.
	Join(group netip.Addr) error
	Leave(group netip.Addr) error

	// Now returns the time on the link's monotonic clock. Deadlines are on
	// this clock. It is never negative.
	Now() time.Duration

	// Counters returns the link's own counters by name, among them one for
	// each reason that it drops a packet, named drop_*.
	Counters() map[string]uint64

	// Close releases the link and ends every Wait. Of the queues' methods only
	// Wait and Wake may be running when it is called, or be called later.
	Close() error
}

// Info describes a link.
type Info struct {
	Kind      string // "udp", "raw", "xdp", "frame" or "sim"
	Mode      string // what is in force, in words, such as "native, copy"
	Interface string // empty if the link is not tied to one
	// Addrs are the local addresses that the link serves. It is empty if the
	// link serves every address of the host.
	Addrs        []netip.Addr
	Port         uint16 // the UDP port on which it receives
	HardwareAddr net.HardwareAddr
	MTU          int // the largest IP packet
	// Backlog is about how many packets with 1 KiB of payload one queue can
	// hold for a receiver that is not looking.
	Backlog int
}

// A Path says how packets reach one destination.
type Path struct {
	Dst netip.Addr // IPv4 in the 4-byte form; link-local IPv6 may have a zone
	Src netip.Addr // if unset, the link chooses
	// DstPort is, if zero, the port on which the link itself receives.
	DstPort uint16
	// SrcPort spreads flows over network paths. A link that cannot choose
	// its source port ignores it.
	SrcPort      uint16
	FlowLabel    uint32 // IPv6 only; a link may ignore it
	TrafficClass bth.TrafficClass
	HopLimit     uint8 // zero means 64
}

// A Route is a path made ready by a link, for use on that link and its
// wrappers alone. It is safe for concurrent use and needs no closing.
type Route interface {
	// Path returns the path with every choice filled in.
	Path() Path
	// MTU returns the largest IP packet that the route can carry now.
	MTU() int
}

// A Queue moves batches of packets. Only Wait blocks. One goroutine at a time
// may call Room, Put, Flush and Receive. Meanwhile one other may be in Wait,
// and any may call Wake.
type Queue interface {
	// Room returns how many more packets of any size Put will take. Flush
	// makes room, unless the network is pushing back.
	Room() int

	// Put copies a packet into the queue's own buffer and appends its ICRC,
	// computed over the copy. It keeps no reference to the packet. Without
	// room, the packet is a counted drop.
	Put(*Outgoing)

	// Flush hands what was Put to the network. If that pushes back, the rest
	// stays queued, pending is true, and the caller should flush again soon.
	// A packet that cannot be sent at all is a counted drop, and err gives
	// the cause; the queue stays usable.
	Flush() (pending bool, err error)

	// Receive returns the packets that have arrived, in order, or none. They
	// and their bytes are the caller's, to read or change, until the next
	// Receive. Some may remain when it returns a batch; none remained when it
	// returns an empty one.
	Receive() []Datagram

	// Wait blocks until Receive may have something, the link's clock reaches
	// the deadline, or Wake is called. It may return early. Once the link is
	// closed it returns net.ErrClosed.
	Wait(deadline time.Duration) error

	// Wake ends the current Wait or, if there is none, the next.
	Wake()
}

// Outgoing is a packet on its way to the network. The UDP payload will be
// Header, Payload, Pad zero bytes and the ICRC: at most [MaxDatagram] bytes.
type Outgoing struct {
	Route   Route
	Header  []byte // normally the BTH and extension headers; any bytes will do
	Payload []byte
	Pad     uint8 // 0 to 3
	// SpoilICRC is XORed into the ICRC, to test a peer.
	SpoilICRC uint32
	// Sent, if not nil, is filled in with the packet as it will be on the
	// wire, or with nil Data if Put does not queue it. The bytes are valid
	// until the next call on the queue.
	Sent *Datagram
}

// MaxDatagram is the longest UDP payload that every link can move, its MTU
// permitting: path MTU 4096 with headers, and some to spare for testing.
const MaxDatagram = 4096 + 128

// A Datagram is a packet as it was on the wire.
type Datagram struct {
	// Envelope has the addresses without zones. A link that cannot see the
	// IPv4 ID recovers it from the ICRC.
	bth.Envelope
	Data    []byte // the UDP payload, ICRC included
	BadICRC bool   // also set if Data is too short to have one
}
