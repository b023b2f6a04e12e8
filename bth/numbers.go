package bth

import (
	"fmt"
	"math/bits"
	"time"
)

const mask24 = 1<<24 - 1

// A PSN is a packet sequence number. It has 24 bits and wraps, so compare two
// with Sub and never with < or >.
type PSN uint32

// MaxPSN is the last PSN before the wrap.
const MaxPSN PSN = mask24

// Add returns the PSN n packets after p; n may be negative.
func (p PSN) Add(n int) PSN { return (p + PSN(n)) & mask24 }

// Sub returns how far p is ahead of q, from -2^23 to 2^23-1. With q the
// expected PSN, a negative result is a duplicate and a positive one a gap.
func (p PSN) Sub(q PSN) int { return int(int32((p-q)<<8) >> 8) }

// An MSN is a message sequence number: how many requests a responder has
// finished, modulo 2^24.
type MSN uint32

// Next returns the MSN after m.
func (m MSN) Next() MSN { return (m + 1) & mask24 }

// A QPN is a queue pair's 24-bit number.
type QPN uint32

// Queue pair numbers with a fixed meaning.
const (
	ManagementQPN QPN = 1
	MulticastQPN  QPN = mask24
)

func (n QPN) String() string { return fmt.Sprintf("0x%06x", uint32(n)) }

// An RKey grants remote access to a memory region or window.
type RKey uint32

func (k RKey) String() string { return fmt.Sprintf("0x%08x", uint32(k)) }

// A QKey admits datagrams to a UD queue pair.
type QKey uint32

// ManagementQKey is the Q_Key of QP1.
const ManagementQKey QKey = 0x80010000

// A PKey names a partition in its low 15 bits; the top bit marks a full member.
type PKey uint16

// DefaultPKey is full membership of the default partition, the only one that
// RoCE devices use.
const DefaultPKey PKey = 0xFFFF

// An MTU is a path MTU: the payload bytes in a full packet.
type MTU int

// The five path MTUs.
const (
	MTU256 MTU = 256 << iota
	MTU512
	MTU1024
	MTU2048
	MTU4096
)

// Valid reports whether m is one of the five path MTUs.
func (m MTU) Valid() bool { return m >= MTU256 && m <= MTU4096 && m&(m-1) == 0 }

// Code returns the code of a valid MTU in CM messages and in verbs, 1 to 5.
func (m MTU) Code() uint8 { return uint8(bits.Len(uint(m)) - 8) }

// MTUFromCode returns the MTU with the given code, or 0 if there is none.
func MTUFromCode(code uint8) MTU {
	if code < 1 || code > 5 {
		return 0
	}
	return 128 << code
}

// Packets returns how many packets, and so PSNs, a message of the given
// length takes at a valid MTU. An empty message takes one.
func (m MTU) Packets(length uint32) int {
	return max(1, int((uint64(length)+uint64(m)-1)>>bits.TrailingZeros(uint(m))))
}

// A Timeout is the 5-bit code of an ACK or CM timeout: 4.096 µs × 2^code.
// As an ACK timeout, 0 means never.
type Timeout uint8

// Duration returns 4.096 µs × 2^t.
func (t Timeout) Duration() time.Duration { return 4096 * time.Nanosecond << (t & 31) }

// An RNRTimer is the 5-bit code of the wait that an RNR NAK asks for: from
// 1 (10 µs) to 31 (491.52 ms), and 0 for the longest, 655.36 ms.
type RNRTimer uint8

// Duration returns the wait.
func (t RNRTimer) Duration() time.Duration {
	code := uint8(t & 31)
	if code == 0 {
		code = 32
	}
	return time.Duration(halfSteps(code)) * 10 * time.Microsecond
}

// halfSteps is the series behind RNR timers and credits: 0, 1, 2, 3, 4, 6, 8,
// 12, and so on, doubling every second step.
func halfSteps(code uint8) int {
	if code < 2 {
		return int(code)
	}
	return int(2+code&1) << (code/2 - 1)
}
