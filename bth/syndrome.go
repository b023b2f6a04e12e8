package bth

import "fmt"

// A Syndrome is the first byte of an AETH: an ACK with its credit code, an
// RNR NAK with its timer, or a NAK with its cause.
type Syndrome uint8

// The syndromes that take no argument.
const (
	// ACK is a positive acknowledgement from a responder that does not count
	// credits. Values below it are ACKs too, with a credit code.
	ACK                  Syndrome = 0x1F
	NAKSequence          Syndrome = 0x60
	NAKInvalidRequest    Syndrome = 0x61
	NAKRemoteAccess      Syndrome = 0x62
	NAKRemoteOperational Syndrome = 0x63
)

// RNRNAK returns the syndrome that says "no receive is posted; wait t".
func RNRNAK(t RNRTimer) Syndrome { return 0x20 | Syndrome(t&31) }

// IsACK reports whether s is a positive acknowledgement.
func (s Syndrome) IsACK() bool { return s>>5 == 0 }

// IsRNR reports whether s is a receiver-not-ready NAK.
func (s Syndrome) IsRNR() bool { return s>>5 == 1 }

// IsNAK reports whether s is a NAK other than RNR.
func (s Syndrome) IsNAK() bool { return s>>5 == 3 }

// RNRTimer returns the wait in an RNR NAK.
func (s Syndrome) RNRTimer() RNRTimer { return RNRTimer(s & 31) }

// Credits returns how many posted receives an ACK advertises, and false if
// the responder does not count them.
func (s Syndrome) Credits() (int, bool) {
	if s >= ACK {
		return 0, false
	}
	return halfSteps(uint8(s)), true
}

func (s Syndrome) String() string {
	if credits, counted := s.Credits(); counted {
		return fmt.Sprintf("ACK (%d credits)", credits)
	}
	switch {
	case s == ACK:
		return "ACK"
	case s.IsRNR():
		return fmt.Sprintf("RNR NAK (wait %v)", s.RNRTimer().Duration())
	case s == NAKSequence:
		return "NAK (sequence error)"
	case s == NAKInvalidRequest:
		return "NAK (invalid request)"
	case s == NAKRemoteAccess:
		return "NAK (remote access error)"
	case s == NAKRemoteOperational:
		return "NAK (remote operational error)"
	}
	return fmt.Sprintf("reserved syndrome 0x%02x", uint8(s))
}
