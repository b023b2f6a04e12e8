// Package bth is the RoCEv2 wire format: the Base Transport Header and the
// headers that follow it, opcodes, sequence number arithmetic and the ICRC.
//
// A packet is laid out as
//
//	IP | UDP | BTH | extension headers | payload | pad | ICRC
//
// [Envelope] describes the first two parts and [Packet] the rest. Decoding
// refills a value that the caller keeps and encoding appends to the caller's
// slice, so neither allocates. Every field is big-endian except the ICRC.
package bth

// UDPPort is the destination port of RoCEv2 packets, replies included.
const UDPPort = 4791

// Sizes in bytes.
const (
	BTHLen  = 12
	ICRCLen = 4
	// MaxHeaderLen is the longest run of transport headers: an atomic request.
	MaxHeaderLen = BTHLen + atomicETHLen
	// GRHLen is the area that opens every UD receive buffer.
	GRHLen = 40
)

// MaxMessage is the length of the longest message, 2 GiB.
const MaxMessage = 1 << 31
