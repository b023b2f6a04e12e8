// Package mad is the wire format of the InfiniBand connection manager (CM) and
// of the RDMA-CM addressing on top of it.
//
// Each message is a 256-byte management datagram (MAD), sent as a UD SEND from
// QP1 to QP1. A connection is made by [REQ], [REP] and [RTU], refused by [REJ],
// kept waiting by [MRA] and ended by [DREQ] and [DREP]. [SIDRRequest] and
// [SIDRReply] look up a UD service.
//
// In field names, "local" is always the sender of the message. Private data has
// no length on the wire: the receiver gets the whole area.
package mad

import (
	"errors"
	"fmt"
)

// Sizes in bytes.
const (
	Len       = 256
	HeaderLen = 24
)

// The header values of every CM message.
const (
	BaseVersion  = 1
	ClassCM      = 0x07
	ClassVersion = 2
	MethodSend   = 0x03 // for replies too
)

// Why a datagram does not decode.
var (
	ErrLength           = errors.New("mad: a management datagram must be 256 bytes long")
	ErrNotCM            = errors.New("mad: not a connection manager message of class version 2")
	ErrUnknownAttribute = errors.New("mad: unknown connection manager message")
)

// An Attribute says which message follows the header.
type Attribute uint16

// The CM attributes. LAP and APR, which manage alternate paths, have names
// here but no message type.
const (
	AttrREQ Attribute = 0x10 + iota
	AttrMRA
	AttrREJ
	AttrREP
	AttrRTU
	AttrDREQ
	AttrDREP
	AttrSIDRRequest
	AttrSIDRReply
	AttrLAP
	AttrAPR
)

// String returns a name such as REQ or SIDR_REP.
func (a Attribute) String() string {
	if a < AttrREQ || a > AttrAPR {
		return fmt.Sprintf("attribute 0x%04x", uint16(a))
	}
	return [...]string{"REQ", "MRA", "REJ", "REP", "RTU", "DREQ", "DREP", "SIDR_REQ", "SIDR_REP", "LAP", "APR"}[a-AttrREQ]
}

// A TID is a transaction ID. A reply echoes that of its request.
type TID uint64

// Header opens every MAD.
type Header struct {
	BaseVersion   uint8
	Class         uint8
	ClassVersion  uint8
	Method        uint8
	Status        uint16
	ClassSpecific uint16
	TID           TID
	Attribute     Attribute
	Modifier      uint32
}

func (h *Header) layout(c codec) {
	number(c, 0, 1, &h.BaseVersion)
	number(c, 1, 1, &h.Class)
	number(c, 2, 1, &h.ClassVersion)
	number(c, 3, 1, &h.Method)
	number(c, 4, 2, &h.Status)
	number(c, 6, 2, &h.ClassSpecific)
	number(c, 8, 8, &h.TID)
	number(c, 16, 2, &h.Attribute)
	number(c, 20, 4, &h.Modifier)
}

// A Message is the body of a MAD: a pointer to one of [REQ], [REP], [RTU],
// [REJ], [MRA], [DREQ], [DREP], [SIDRRequest] and [SIDRReply].
type Message interface {
	Attribute() Attribute
	layout(codec)
}

// NewHeader returns the header that goes with m.
func NewHeader(tid TID, m Message) Header {
	return Header{
		BaseVersion: BaseVersion, Class: ClassCM, ClassVersion: ClassVersion, Method: MethodSend,
		TID: tid, Attribute: m.Attribute(),
	}
}

// Append appends the MAD that carries m. A value too wide for its field loses
// its top bits.
func Append(b []byte, tid TID, m Message) []byte { return NewHeader(tid, m).Append(b, m) }

// Append appends a MAD with this header, right or wrong, and the body m.
func (h Header) Append(b []byte, m Message) []byte {
	b = append(b, make([]byte, Len)...)
	out := b[len(b)-Len:]
	h.layout(codec{b: out, write: true})
	m.layout(codec{b: out[HeaderLen:], write: true})
	return b
}

// Decode reads the payload of a datagram sent to QP1. The message does not
// point into b. With any error, the header is filled in if b holds one.
func Decode(b []byte) (Header, Message, error) {
	var h Header
	if len(b) >= HeaderLen {
		h.layout(codec{b: b})
	}
	if len(b) != Len {
		return h, nil, ErrLength
	}
	if h.BaseVersion != BaseVersion || h.Class != ClassCM || h.ClassVersion != ClassVersion || h.Method != MethodSend {
		return h, nil, ErrNotCM
	}
	var m Message
	switch h.Attribute {
	case AttrREQ:
		m = new(REQ)
	case AttrMRA:
		m = new(MRA)
	case AttrREJ:
		m = new(REJ)
	case AttrREP:
		m = new(REP)
	case AttrRTU:
		m = new(RTU)
	case AttrDREQ:
		m = new(DREQ)
	case AttrDREP:
		m = new(DREP)
	case AttrSIDRRequest:
		m = new(SIDRRequest)
	case AttrSIDRReply:
		m = new(SIDRReply)
	default:
		return h, nil, ErrUnknownAttribute
	}
	m.layout(codec{b: b[HeaderLen:]})
	return h, m, nil
}
