package transport

import (
	"bytes"
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"time"
)

const (
	frameAskInterval = time.Second
	// The most addresses that a link remembers, and that it is asking for at
	// one time. Past either, another is forgotten.
	frameNeighbourLimit = 4096
	frameAskingLimit    = 16

	frameProtocolUDP    = 17
	frameProtocolICMPv6 = 58

	arpRequest = 1
	arpReply   = 2
	arpLen     = 28

	ndSolicitation  = 135
	ndAdvertisement = 136
	ndIPLen         = 40
	ndFixedLen      = 24 // type, code, checksum, flags and target
	ndSourceOption  = 1
	ndTargetOption  = 2
	ndHopLimit      = 255
	ndSolicitedFlag = 0x40
	ndOverrideFlag  = 0x20
)

var (
	frameBroadcast = frameMAC{0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF}
	// arpPrefix says that a message maps IPv4 to Ethernet.
	arpPrefix = []byte{0, 1, 0x08, 0, 6, 4, 0}
)

func (m frameMAC) isGroup() bool  { return m[0]&1 != 0 }
func (m frameMAC) String() string { return net.HardwareAddr(m[:]).String() }

// frameGroupMAC maps a multicast address as RFC 1112 and RFC 2464 do.
func frameGroupMAC(group netip.Addr) frameMAC {
	ip := group.As16()
	if group.Is4() {
		return frameMAC{0x01, 0x00, 0x5E, ip[13] & 0x7F, ip[14], ip[15]}
	}
	return frameMAC{0x33, 0x33, ip[12], ip[13], ip[14], ip[15]}
}

type frameNeighbour struct {
	mac     frameMAC
	known   bool
	asker   netip.Addr // our address, while we ask
	waiting [][]byte   // frames for it
}

// resolve returns what is known of dst, and starts asking if that is nothing.
func (l *frameLink) resolve(src, dst netip.Addr) *frameNeighbour {
	switch {
	case dst.IsMulticast():
		return &frameNeighbour{mac: frameGroupMAC(dst), known: true}
	case l.config.NextHop != nil:
		return &frameNeighbour{mac: frameMAC(l.config.NextHop), known: true}
	case l.neighbours[dst] == nil:
		l.forgetBeyond(frameAskingLimit, false)
		l.neighbours[dst] = &frameNeighbour{asker: src}
		l.ask(src, dst)
	}
	return l.neighbours[dst]
}

// forgetBeyond makes room for one more known or unknown neighbour.
func (l *frameLink) forgetBeyond(limit int, known bool) {
	if len(l.neighbours) < limit {
		return
	}
	count := 0
	for addr, n := range l.neighbours {
		if n.known != known {
			continue
		}
		if count++; count >= limit {
			l.counters["drop_tx_no_neighbour"] += uint64(len(n.waiting))
			delete(l.neighbours, addr)
		}
	}
}

// sendTo sends a frame along a path, or keeps it until the neighbour answers.
func (l *frameLink) sendTo(path *Path, frame []byte) bool {
	n := l.resolve(path.Src, path.Dst)
	switch {
	case n.known:
		return l.emit(n.mac, frame)
	case len(n.waiting) >= frameOutbox:
		l.drop("drop_tx_no_neighbour", path.Dst.String()+" has not answered ARP or neighbour discovery")
		return false
	}
	n.waiting = append(n.waiting, frame)
	return true
}

func (l *frameLink) learn(addr netip.Addr, mac frameMAC) {
	if mac.isGroup() || addr.IsUnspecified() {
		return
	}
	n := l.neighbours[addr]
	if n == nil {
		l.forgetBeyond(frameNeighbourLimit, true)
		n = &frameNeighbour{}
		l.neighbours[addr] = n
	}
	for _, frame := range n.waiting {
		l.emit(mac, frame)
	}
	*n = frameNeighbour{mac: mac, known: true}
}

// askAgain repeats the open questions, unless the other end has yet to read
// what it was sent before.
func (l *frameLink) askAgain() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.outbox) > 0 {
		return
	}
	for addr, n := range l.neighbours {
		if !n.known {
			l.ask(n.asker, addr)
		}
	}
}

func (l *frameLink) ask(src, target netip.Addr) {
	if target.Is4() {
		l.emit(frameBroadcast, l.arpFrame(arpRequest, src, frameMAC{}, target))
		return
	}
	ip := target.As16()
	group := netip.AddrFrom16([16]byte{0xFF, 0x02, 11: 0x01, 0xFF, ip[13], ip[14], ip[15]})
	l.emit(frameGroupMAC(group), l.ndFrame(src, group, ndSolicitation, 0, target))
}

func (l *frameLink) arpFrame(operation byte, src netip.Addr, dstMAC frameMAC, dst netip.Addr) []byte {
	return slices.Concat(l.frameHeader(frameTypeARP), arpPrefix, []byte{operation}, l.mac[:], src.AsSlice(), dstMAC[:], dst.AsSlice())
}

func (l *frameLink) acceptARP(m []byte) {
	if len(m) < arpLen || !bytes.HasPrefix(m, arpPrefix) {
		l.drop("drop_rx_malformed", "not ARP for IPv4 over Ethernet")
		return
	}
	senderMAC, sender, target := frameMAC(m[8:]), netip.AddrFrom4([4]byte(m[14:])), netip.AddrFrom4([4]byte(m[24:]))
	ours := slices.Contains(l.config.Addrs, target)
	if ours || l.neighbours[sender] != nil {
		l.learn(sender, senderMAC)
	}
	if ours && m[7] == arpRequest {
		l.emit(senderMAC, l.arpFrame(arpReply, target, senderMAC, sender))
	}
}

// ndFrame builds a solicitation or an advertisement (RFC 4861) with our MAC
// address as its option.
func (l *frameLink) ndFrame(src, dst netip.Addr, kind, flags byte, target netip.Addr) []byte {
	option := byte(ndSourceOption)
	if kind == ndAdvertisement {
		option = ndTargetOption
	}
	m := slices.Concat([]byte{kind, 0, 0, 0, flags, 0, 0, 0}, target.AsSlice(), []byte{option, 1}, l.mac[:])
	binary.BigEndian.PutUint16(m[2:], framePayloadChecksum(src, dst, frameProtocolICMPv6, m))
	ip := []byte{0x60, 0, 0, 0, 0, byte(len(m)), frameProtocolICMPv6, ndHopLimit}
	return slices.Concat(l.frameHeader(frameTypeIPv6), ip, src.AsSlice(), dst.AsSlice(), m)
}

func isNeighbourMessage(packet []byte) bool {
	return len(packet) > ndIPLen && packet[6] == frameProtocolICMPv6 &&
		(packet[ndIPLen] == ndSolicitation || packet[ndIPLen] == ndAdvertisement)
}

func (l *frameLink) acceptND(from frameMAC, packet []byte) {
	src, dst := netip.AddrFrom16([16]byte(packet[8:])), netip.AddrFrom16([16]byte(packet[24:]))
	m, size := packet[ndIPLen:], int(binary.BigEndian.Uint16(packet[4:]))
	if size < ndFixedLen || size > len(m) || packet[7] != ndHopLimit || framePayloadChecksum(src, dst, frameProtocolICMPv6, m[:size]) != 0 {
		l.drop("drop_rx_malformed", "neighbour discovery with a wrong length, hop limit or checksum")
		return
	}
	target, mac := netip.AddrFrom16([16]byte(m[8:])), from
	for options := m[ndFixedLen:size]; len(options) >= 8 && options[1] > 0; options = options[min(8*int(options[1]), len(options)):] {
		if options[0] == ndSourceOption || options[0] == ndTargetOption {
			mac = frameMAC(options[2:])
		}
	}
	switch {
	case m[0] == ndAdvertisement:
		if l.neighbours[target] != nil {
			l.learn(target, mac)
		}
	case !slices.Contains(l.config.Addrs, target):
	case src.IsUnspecified(): // someone checks whether our address is free
		all := netip.IPv6LinkLocalAllNodes()
		l.emit(frameGroupMAC(all), l.ndFrame(target, all, ndAdvertisement, ndOverrideFlag, target))
	default:
		l.learn(src, mac)
		l.emit(mac, l.ndFrame(target, src, ndAdvertisement, ndSolicitedFlag|ndOverrideFlag, target))
	}
}

// frameChecksum is the Internet checksum; over data that holds its own it is zero.
func frameChecksum(data []byte) uint16 {
	var sum uint32
	for i, b := range data {
		sum += uint32(b) << (8 - i&1*8)
	}
	sum = sum>>16 + sum&0xFFFF
	return ^uint16(sum + sum>>16)
}

// framePayloadChecksum covers the pseudo-header too, which sums alike in both families.
func framePayloadChecksum(src, dst netip.Addr, protocol byte, payload []byte) uint16 {
	return frameChecksum(slices.Concat(src.AsSlice(), dst.AsSlice(), []byte{0, protocol, byte(len(payload) >> 8), byte(len(payload))}, payload))
}
