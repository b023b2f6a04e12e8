package bth

import (
	"encoding/binary"
	"hash/crc32"
)

// The ICRC is the CRC-32 of Ethernet over eight 0xFF bytes, which stand for
// InfiniBand's link header, and the packet from its IP header to its pad. The
// fields that routers and switches may change count as all ones.

// afterLinkHeader is the CRC register after the eight 0xFF bytes.
const afterLinkHeader = 0xDEBB20E3

// ICRC returns the invariant CRC of body (BTH to pad) in this envelope. It
// goes on the wire least significant byte first.
func (e *Envelope) ICRC(body []byte) uint32 {
	var room [ipv6Len + udpLen + BTHLen]byte
	h := e.AppendHeaders(room[:0], len(body)+ICRCLen)
	if len(h) == ipv4Len+udpLen {
		h[1], h[8], h[10], h[11] = 0xFF, 0xFF, 0xFF, 0xFF // TOS, TTL, checksum
	} else {
		h[0], h[1], h[2], h[3], h[7] = 0x6F, 0xFF, 0xFF, 0xFF, 0xFF // class, flow label, hop limit
	}
	h[len(h)-2], h[len(h)-1] = 0xFF, 0xFF // UDP checksum
	if len(body) > 4 {
		h = append(append(h, body[:4]...), 0xFF) // FECN, BECN
		body = body[5:]
	}
	// By hand, because a slice handed to package crc32 moves to the heap.
	crc := uint32(afterLinkHeader)
	for _, b := range h {
		crc = crc32.IEEETable[byte(crc)^b] ^ crc>>8
	}
	return crc32.Update(^crc, crc32.IEEETable, body)
}

// Verify reports whether a UDP payload ends with its correct ICRC.
func (e *Envelope) Verify(udpPayload []byte) bool {
	end := len(udpPayload) - ICRCLen
	return end >= BTHLen && e.ICRC(udpPayload[:end]) == binary.LittleEndian.Uint32(udpPayload[end:])
}
