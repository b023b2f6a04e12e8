package xdp

import (
	"encoding/binary"
	"net/netip"

	"github.com/goroce/goroce/bth"
)

const (
	ethernetLen   = 14
	tagLen        = 4
	minFrameLen   = 60
	vlanMask      = 0x0FFF
	etherTypeIPv4 = 0x0800
	etherTypeVLAN = 0x8100
	etherTypeIPv6 = 0x86DD
)

type mac [6]byte

// groupMAC returns the Ethernet address of a multicast group.
func groupMAC(group netip.Addr) mac {
	a := group.As16()
	if group.Is4() {
		return mac{0x01, 0x00, 0x5E, a[13] & 0x7F, a[14], a[15]}
	}
	return mac{0x33, 0x33, a[12], a[13], a[14], a[15]}
}

// appendEthernet appends the Ethernet header for a packet. On a VLAN, the
// priority is the top three bits of the DSCP.
func appendEthernet(b []byte, dst, src mac, vlan uint16, e *bth.Envelope) []byte {
	b = append(append(b, dst[:]...), src[:]...)
	if vlan != 0 {
		b = binary.BigEndian.AppendUint32(b, etherTypeVLAN<<16|uint32(e.TrafficClass>>5)<<13|uint32(vlan))
	}
	if e.Dst.Addr().Is4() {
		return binary.BigEndian.AppendUint16(b, etherTypeIPv4)
	}
	return binary.BigEndian.AppendUint16(b, etherTypeIPv6)
}

// parseFrame fills e from an Ethernet frame, and returns the UDP payload and
// checksum. It leaves the latter unchecked: the ICRC covers the same bytes,
// and a sender on this host leaves the checksum for hardware to finish.
func parseFrame(frame []byte, e *bth.Envelope) (payload []byte, udpChecksum uint16, ok bool) {
	if len(frame) < ethernetLen+tagLen {
		return nil, 0, false
	}
	if binary.BigEndian.Uint16(frame[12:]) == etherTypeVLAN {
		frame = frame[tagLen:]
	}
	packet := frame[ethernetLen:]
	payload, err := e.Decode(packet)
	if err != nil {
		return nil, 0, false
	}
	etherType := uint16(etherTypeIPv6)
	if e.Dst.Addr().Is4() {
		etherType = etherTypeIPv4
		var sum uint64
		for i := 0; i < 20; i += 4 {
			sum += uint64(binary.BigEndian.Uint32(packet[i:]))
		}
		if sum%0xFFFF != 0 { // the header checksum
			return nil, 0, false
		}
	}
	return payload[:len(payload):len(payload)], binary.BigEndian.Uint16(packet[e.HeaderLen()-2:]), binary.BigEndian.Uint16(frame[12:]) == etherType
}
