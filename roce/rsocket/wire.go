package rsocket

import (
	"encoding/binary"
	"errors"

	"github.com/goroce/goroce/bth"
	"github.com/goroce/goroce/roce"
)

// A stream's bytes are WRITEs into buffers that the receiver has offered. The
// first offer comes with the greeting; the receiver WRITEs each later one into
// the next slot of a small table at the sender. Every WRITE has immediate data
// that says what it is, and so uses up a receive, which credits account for.

var errGreeting = errors.New("the peer does not speak version 1 of the rsocket protocol")

// A notice is immediate data: a kind in the top three bits, and a value.
type notice uint32

const (
	kindData    notice = 0 << 29 // the value is the number of bytes
	kindCredit  notice = 4 << 29 // the count of data messages, modulo 2^16, at which to stop
	kindControl notice = 7 << 29

	noticeDisconnect = kindControl
	noticeShutdown   = kindControl | 2 // no more data from this side
)

func (n notice) kind() notice { return n & (7 << 29) }
func (n notice) value() int   { return int(n &^ (7 << 29)) }

// offerLen is the length of a buffer's description: address, key and length.
const offerLen = 16

func putOffer(b []byte, order binary.ByteOrder, offer roce.RemoteBuffer) {
	order.PutUint64(b, offer.Addr)
	order.PutUint32(b[8:], uint32(offer.Key))
	order.PutUint32(b[12:], uint32(offer.Length))
}

func parseOffer(b []byte, order binary.ByteOrder) roce.RemoteBuffer {
	return roce.RemoteBuffer{Addr: order.Uint64(b), Key: bth.RKey(order.Uint32(b[8:])), Length: uint64(order.Uint32(b[12:]))}
}

// A greeting is the private data of the request and of the acceptance.
type greeting struct {
	order   binary.ByteOrder // of the offers to be written into its table
	credits uint16
	table   roce.RemoteBuffer // its Length counts slots
	first   roce.RemoteBuffer
}

const (
	greetingLen   = 8 + 2*offerLen
	version       = 1
	flagBigEndian = 1
)

func (g greeting) marshal() []byte {
	b := make([]byte, greetingLen)
	b[0] = version
	if g.order == binary.BigEndian {
		b[1] = flagBigEndian
	}
	binary.BigEndian.PutUint16(b[2:], g.credits)
	putOffer(b[8:], binary.BigEndian, g.table)
	putOffer(b[8+offerLen:], binary.BigEndian, g.first)
	return b
}

func parseGreeting(b []byte) (greeting, error) {
	if len(b) < greetingLen || b[0] != version {
		return greeting{}, errGreeting
	}
	g := greeting{
		order: binary.LittleEndian, credits: binary.BigEndian.Uint16(b[2:]),
		table: parseOffer(b[8:], binary.BigEndian), first: parseOffer(b[8+offerLen:], binary.BigEndian),
	}
	if b[1]&flagBigEndian != 0 {
		g.order = binary.BigEndian
	}
	if g.table.Length < tableSlots || g.first.Length == 0 {
		return greeting{}, errGreeting
	}
	return g, nil
}
