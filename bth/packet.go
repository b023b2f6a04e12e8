package bth

import (
	"encoding/binary"
	"errors"
	"slices"
)

// Why a packet does not decode.
var (
	ErrTruncated     = errors.New("bth: packet is shorter than its headers, pad and ICRC")
	ErrUnknownOpcode = errors.New("bth: unknown opcode")
)

// BTH is the Base Transport Header, which opens every packet.
type BTH struct {
	Opcode    Opcode
	Solicited bool  // wake a receiver that waits for solicited events
	MigReq    bool  // path migration state; NICs send true, rxe false
	PadCount  uint8 // zero bytes after the payload, 0 to 3
	Version   uint8 // TVER; always 0
	FECN      bool
	BECN      bool // set in a CNP
	AckReq    bool
	PKey      PKey
	DestQP    QPN
	PSN       PSN
}

// RETH names the remote memory of a WRITE, READ, FLUSH or ATOMIC WRITE.
type RETH struct {
	Addr   uint64
	RKey   RKey
	Length uint32 // of the whole message
}

// AETH acknowledges or refuses requests.
type AETH struct {
	Syndrome Syndrome
	MSN      MSN
}

// DETH opens a datagram.
type DETH struct {
	QKey  QKey
	SrcQP QPN
}

// AtomicETH describes a compare-and-swap or a fetch-and-add.
type AtomicETH struct {
	Addr    uint64
	RKey    RKey
	SwapAdd uint64
	Compare uint64
}

// FETH says what a FLUSH must achieve.
type FETH struct {
	Global      bool // make earlier writes visible to all
	Persistent  bool // make them survive a loss of power
	WholeRegion bool // flush the region, not only the RETH's range
}

// A Packet is the UDP payload of a RoCEv2 packet. Its opcode says which of
// the extension headers count; the others are neither read nor written.
type Packet struct {
	BTH
	DETH      DETH
	FETH      FETH
	RETH      RETH
	AtomicETH AtomicETH
	AETH      AETH
	Original  uint64 // AtomicAckETH: the value before the operation
	Imm       uint32 // ImmDt, read as big-endian
	IETH      RKey   // the key to invalidate
	Payload   []byte // without pad and ICRC
}

var be = binary.BigEndian

// Decode fills p from a UDP payload, which ends with an ICRC that Decode does
// not check. Payload then points into b. With any error but a b too short for
// BTH and ICRC, the BTH is filled in all the same.
func (p *Packet) Decode(b []byte) error {
	if len(b) < BTHLen+ICRCLen {
		return ErrTruncated
	}
	p.Opcode = Opcode(b[0])
	p.Solicited = b[1]&0x80 != 0
	p.MigReq = b[1]&0x40 != 0
	p.PadCount = b[1] >> 4 & 3
	p.Version = b[1] & 0x0F
	p.PKey = PKey(be.Uint16(b[2:]))
	p.FECN = b[4]&0x80 != 0
	p.BECN = b[4]&0x40 != 0
	p.DestQP = QPN(be.Uint32(b[4:]) & mask24)
	p.AckReq = b[8]&0x80 != 0
	p.PSN = PSN(be.Uint32(b[8:]) & mask24)

	info := &opcodes[p.Opcode]
	start, end := int(info.headerLen), len(b)-ICRCLen-int(p.PadCount)
	if info.operation == OpUnknown {
		p.Payload = nil
		return ErrUnknownOpcode
	}
	if end < start {
		p.Payload = nil
		return ErrTruncated
	}
	p.Payload = b[start:end:end]
	if info.parts&^HasPayload != 0 {
		p.decodeExtensions(info.parts, b[BTHLen:start])
	}
	return nil
}

func (p *Packet) decodeExtensions(parts Parts, b []byte) {
	if parts&HasDETH != 0 {
		p.DETH = DETH{QKey(be.Uint32(b)), QPN(be.Uint32(b[4:]) & mask24)}
		b = b[8:]
	}
	if parts&HasFETH != 0 {
		p.FETH = FETH{b[3]&0x01 != 0, b[3]&0x02 != 0, b[3]&0x30 == 0x10}
		b = b[4:]
	}
	if parts&HasRETH != 0 {
		p.RETH = RETH{be.Uint64(b), RKey(be.Uint32(b[8:])), be.Uint32(b[12:])}
		b = b[16:]
	}
	if parts&HasAtomicETH != 0 {
		p.AtomicETH = AtomicETH{be.Uint64(b), RKey(be.Uint32(b[8:])), be.Uint64(b[12:]), be.Uint64(b[20:])}
	}
	if parts&HasAETH != 0 {
		p.AETH = AETH{Syndrome(b[0]), MSN(be.Uint32(b) & mask24)}
		b = b[4:]
	}
	switch {
	case parts&HasAtomicAckETH != 0:
		p.Original = be.Uint64(b)
	case parts&HasImmDt != 0:
		p.Imm = be.Uint32(b)
	case parts&HasIETH != 0:
		p.IETH = RKey(be.Uint32(b))
	}
}

// PadFor returns the pad count of a payload of n bytes.
func PadFor(n int) uint8 { return uint8(-n & 3) }

func bit(set bool, mask uint32) uint32 {
	if set {
		return mask
	}
	return 0
}

// AppendHeaders appends the BTH and the opcode's extension headers to b. It
// writes every field as it stands, PadCount included.
func (p *Packet) AppendHeaders(b []byte) []byte {
	n := p.Opcode.HeaderLen()
	b = slices.Grow(b, n)[:len(b)+n]
	h := b[len(b)-n:]
	be.PutUint32(h, uint32(p.Opcode)<<24|bit(p.Solicited, 0x80<<16)|bit(p.MigReq, 0x40<<16)|
		uint32(p.PadCount&3)<<20|uint32(p.Version&0x0F)<<16|uint32(p.PKey))
	be.PutUint32(h[4:], bit(p.FECN, 1<<31)|bit(p.BECN, 1<<30)|uint32(p.DestQP&mask24))
	be.PutUint32(h[8:], bit(p.AckReq, 1<<31)|uint32(p.PSN&mask24))
	if opcodes[p.Opcode].parts == HasRETH|HasPayload { // a WRITE, spared the general way
		p.RETH.put(h[BTHLen:])
	} else if n > BTHLen {
		p.putExtensions(h[BTHLen:])
	}
	return b
}

func (r *RETH) put(b []byte) {
	be.PutUint64(b, r.Addr)
	be.PutUint64(b[8:], uint64(r.RKey)<<32|uint64(r.Length))
}

func (p *Packet) putExtensions(b []byte) {
	parts := opcodes[p.Opcode].parts
	if parts&HasDETH != 0 {
		be.PutUint32(b, uint32(p.DETH.QKey))
		be.PutUint32(b[4:], uint32(p.DETH.SrcQP&mask24))
		b = b[8:]
	}
	if parts&HasFETH != 0 {
		be.PutUint32(b, bit(p.FETH.Global, 0x01)|bit(p.FETH.Persistent, 0x02)|bit(p.FETH.WholeRegion, 0x10))
		b = b[4:]
	}
	if parts&HasRETH != 0 {
		p.RETH.put(b)
		b = b[16:]
	}
	if parts&HasAtomicETH != 0 {
		be.PutUint64(b, p.AtomicETH.Addr)
		be.PutUint32(b[8:], uint32(p.AtomicETH.RKey))
		be.PutUint64(b[12:], p.AtomicETH.SwapAdd)
		be.PutUint64(b[20:], p.AtomicETH.Compare)
	}
	if parts&HasAETH != 0 {
		be.PutUint32(b, uint32(p.AETH.Syndrome)<<24|uint32(p.AETH.MSN&mask24))
		b = b[4:]
	}
	switch {
	case parts&HasAtomicAckETH != 0:
		be.PutUint64(b, p.Original)
	case parts&HasImmDt != 0:
		be.PutUint32(b, p.Imm)
	case parts&HasIETH != 0:
		be.PutUint32(b, uint32(p.IETH))
	case p.Opcode == CNP:
		clear(b)
	}
}

// Append appends all that precedes the ICRC: headers, payload and pad. It
// sets PadCount to suit the payload. [Envelope.Append] makes an IP packet of
// the result.
func (p *Packet) Append(b []byte) []byte {
	var pad [3]byte
	p.PadCount = PadFor(len(p.Payload))
	return append(append(p.AppendHeaders(b), p.Payload...), pad[:p.PadCount]...)
}
