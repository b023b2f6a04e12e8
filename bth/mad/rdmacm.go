package mad

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/goroce/goroce/bth"
)

// A PortSpace is a set of RDMA-CM ports. They are unrelated to the ports of
// real TCP and UDP.
type PortSpace uint16

// The port spaces.
const (
	SpaceIPoIB PortSpace = 0x0002
	SpaceTCP   PortSpace = 0x0106 // RC connections
	SpaceUDP   PortSpace = 0x0111 // UD look-ups
	SpaceIB    PortSpace = 0x013F // any transport
)

func (s PortSpace) String() string {
	switch s {
	case SpaceIPoIB:
		return "IPoIB"
	case SpaceTCP:
		return "TCP"
	case SpaceUDP:
		return "UDP"
	case SpaceIB:
		return "IB"
	}
	return fmt.Sprintf("0x%04x", uint16(s))
}

// UDPQKey is the Q_Key of every queue pair in SpaceUDP.
const UDPQKey bth.QKey = 0x01234567

// A ServiceID names what a REQ or a SIDRRequest asks for.
type ServiceID uint64

// Service returns the ID of a port in this space.
func (s PortSpace) Service(port uint16) ServiceID { return ServiceID(s)<<16 | ServiceID(port) }

// Port splits an RDMA-CM service ID. It returns false for any other.
func (id ServiceID) Port() (space PortSpace, port uint16, ok bool) {
	switch id >> 16 {
	case ServiceID(SpaceIPoIB), ServiceID(SpaceTCP), ServiceID(SpaceUDP), ServiceID(SpaceIB):
		return PortSpace(id >> 16), uint16(id), true
	}
	return 0, 0, false
}

// String returns text such as "TCP port 7174".
func (id ServiceID) String() string {
	if space, port, ok := id.Port(); ok {
		return fmt.Sprintf("%v port %d", space, port)
	}
	return fmt.Sprintf("service 0x%016x", uint64(id))
}

// IPHeaderLen is the length of an IPHeader. The program's data follows it.
const IPHeaderLen = 36

// ErrIPHeader means that private data does not open with an IPHeader.
var ErrIPHeader = errors.New("mad: private data does not open with an RDMA-CM header of version 0")

// An IPHeader opens the private data of a request to an RDMA-CM port. Its
// addresses are of one family, with IPv4 in the 4-byte form.
type IPHeader struct {
	Src netip.AddrPort
	Dst netip.Addr // the port is in the service ID
}

// Append appends the header to b.
func (h IPHeader) Append(b []byte) []byte {
	family := byte(0x60)
	src, dst := h.Src.Addr().As16(), h.Dst.As16()
	if h.Dst.Is4() {
		// Unlike a GID, twelve zeros and the address.
		family = 0x40
		clear(src[:12])
		clear(dst[:12])
	}
	b = binary.BigEndian.AppendUint16(append(b, 0, family), h.Src.Port())
	return append(append(b, src[:]...), dst[:]...)
}

// Decode fills h from private data and returns the program's part of it.
func (h *IPHeader) Decode(private []byte) ([]byte, error) {
	if len(private) < IPHeaderLen || private[0] != 0 {
		return nil, ErrIPHeader
	}
	var src, dst netip.Addr
	switch private[1] >> 4 {
	case 4:
		src, dst = netip.AddrFrom4([4]byte(private[16:])), netip.AddrFrom4([4]byte(private[32:]))
	case 6:
		src, dst = netip.AddrFrom16([16]byte(private[4:])), netip.AddrFrom16([16]byte(private[20:]))
	default:
		return nil, ErrIPHeader
	}
	*h = IPHeader{netip.AddrPortFrom(src, binary.BigEndian.Uint16(private[2:])), dst}
	return private[IPHeaderLen:], nil
}
