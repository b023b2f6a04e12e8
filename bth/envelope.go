package bth

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
)

// ErrNotUDP means that bytes are not one whole, unfragmented IP packet with a
// UDP header straight after the fixed IP header, which is all RoCEv2 allows.
var ErrNotUDP = errors.New("bth: not a whole UDP packet without IP options or fragments")

const (
	ipv4Len     = 20
	ipv6Len     = 40
	udpLen      = 8
	protocolUDP = 17
)

// A TrafficClass is the IPv4 TOS byte or IPv6 traffic class: a DSCP in the
// top six bits and ECN in the low two.
type TrafficClass uint8

// The ECN bits.
const (
	ECT0 TrafficClass = 0b10 // the sender reacts to congestion marks
	CE   TrafficClass = 0b11 // congestion experienced; also the mask of the ECN field
)

// An Envelope is the IP and UDP headers around a packet. Its addresses must
// be of one family, with IPv4 in the 4-byte form.
type Envelope struct {
	Src, Dst     netip.AddrPort
	FlowLabel    uint32 // IPv6 only
	ID           uint16 // IPv4 only; covered by the ICRC
	MayFragment  bool   // IPv4 only: DF is clear; covered by the ICRC
	TrafficClass TrafficClass
	HopLimit     uint8
}

// HeaderLen returns the length of the IP and UDP headers.
func (e *Envelope) HeaderLen() int {
	if e.Dst.Addr().Is4() {
		return ipv4Len + udpLen
	}
	return ipv6Len + udpLen
}

// AppendHeaders appends the IP and UDP headers for a UDP payload of n bytes,
// ICRC included. The UDP checksum is zero in both families, as rxe sends it.
func (e *Envelope) AppendHeaders(b []byte, n int) []byte {
	size := e.HeaderLen()
	b = slices.Grow(b, size)[:len(b)+size]
	h := b[len(b)-size:]
	src, dst := e.Src.Addr().As16(), e.Dst.Addr().As16()
	if size == ipv4Len+udpLen {
		be.PutUint32(h, 0x45<<24|uint32(e.TrafficClass)<<16|uint32(uint16(size+n)))
		be.PutUint32(h[4:], uint32(e.ID)<<16|bit(!e.MayFragment, 0x4000))
		be.PutUint32(h[8:], uint32(e.HopLimit)<<24|protocolUDP<<16)
		copy(h[12:16], src[12:])
		copy(h[16:20], dst[12:])
		be.PutUint16(h[10:], ipv4Checksum(h[:ipv4Len]))
	} else {
		be.PutUint32(h, 6<<28|uint32(e.TrafficClass)<<20|e.FlowLabel&0xFFFFF)
		be.PutUint32(h[4:], uint32(udpLen+n)<<16|protocolUDP<<8|uint32(e.HopLimit))
		copy(h[8:24], src[:])
		copy(h[24:40], dst[:])
	}
	udp := h[size-udpLen:]
	be.PutUint32(udp, uint32(e.Src.Port())<<16|uint32(e.Dst.Port()))
	be.PutUint32(udp[4:], uint32(udpLen+n)<<16)
	return b
}

func ipv4Checksum(header []byte) uint16 {
	var sum uint32
	for i := 0; i < ipv4Len; i += 2 {
		sum += uint32(be.Uint16(header[i:]))
	}
	sum = sum>>16 + sum&0xFFFF
	return ^uint16(sum + sum>>16)
}

// Append appends a whole IP packet: the headers, then body (BTH to pad, as
// from [Packet.Append]), then the ICRC.
func (e *Envelope) Append(b, body []byte) []byte {
	b = append(e.AppendHeaders(b, len(body)+ICRCLen), body...)
	return binary.LittleEndian.AppendUint32(b, e.ICRC(body))
}

// Decode fills e from an IP packet and returns its UDP payload, without any
// link padding that follows. It checks neither the port nor the checksums.
func (e *Envelope) Decode(b []byte) ([]byte, error) {
	var src, dst netip.Addr
	var start, end int
	switch {
	case len(b) >= ipv4Len+udpLen && b[0] == 0x45 && b[9] == protocolUDP && be.Uint16(b[6:])&0xBFFF == 0:
		*e = Envelope{ID: be.Uint16(b[4:]), MayFragment: b[6] == 0, TrafficClass: TrafficClass(b[1]), HopLimit: b[8]}
		src, dst = netip.AddrFrom4([4]byte(b[12:])), netip.AddrFrom4([4]byte(b[16:]))
		start, end = ipv4Len, int(be.Uint16(b[2:]))
	case len(b) >= ipv6Len+udpLen && b[0]>>4 == 6 && b[6] == protocolUDP:
		word := be.Uint32(b)
		*e = Envelope{FlowLabel: word & 0xFFFFF, TrafficClass: TrafficClass(word >> 20), HopLimit: b[7]}
		src, dst = netip.AddrFrom16([16]byte(b[8:])), netip.AddrFrom16([16]byte(b[24:]))
		start, end = ipv6Len, ipv6Len+int(be.Uint16(b[4:]))
	default:
		return nil, ErrNotUDP
	}
	udp := b[start:]
	e.Src, e.Dst = netip.AddrPortFrom(src, be.Uint16(udp)), netip.AddrPortFrom(dst, be.Uint16(udp[2:]))
	if end > len(b) || end < start+udpLen || int(be.Uint16(udp[4:])) != end-start {
		return nil, ErrNotUDP
	}
	return b[start+udpLen : end], nil
}
