package rsocket

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/goroce/goroce/roce"
)

const (
	// tableSlots is how many buffers are on offer at once: the halves of the
	// receiver's ring.
	tableSlots   = 2
	receiveRing  = 512 << 10
	receiveOffer = receiveRing / tableSlots
	sendRing     = 256 << 10
	// maxChunk lets the reader start on a long Write before all of it is there.
	maxChunk = 64 << 10

	// credits is how many data messages the peer may send while we are not looking.
	credits = 512
	// maxData and maxGrants bound our own unacknowledged messages.
	maxData, maxGrants = 128, 8
	// spare is the room in both work queues for messages other than data.
	spare = 16
)

// tableOrder is the byte order that we ask for, whatever the host's.
var tableOrder = binary.LittleEndian

var errProtocol = errors.New("the peer broke the rsocket protocol")

// inflow is the bookkeeping for the bytes that we receive. Positions count from
// the start of the stream.
type inflow struct {
	ring   []byte
	remote roce.RemoteBuffer // the ring, as the peer names it

	read, arrived, offered uint64
	messages, granted      uint16 // data messages seen: now, and at the last grant
}

func (in *inflow) arrive(n int) error {
	if uint64(n) > in.offered-in.arrived {
		return fmt.Errorf("%w: it sent %d bytes with room for %d", errProtocol, n, in.offered-in.arrived)
	}
	in.arrived += uint64(n)
	in.messages++
	return nil
}

func (in *inflow) take(p []byte) (n int) {
	for n < len(p) && in.read < in.arrived {
		at := in.read % receiveRing
		copied := copy(p[n:], in.ring[at:min(receiveRing, at+in.arrived-in.read)])
		in.read += uint64(copied)
		n += copied
	}
	return n
}

// offer gives out the next half of the ring if it has been read, with its
// ordinal in the stream.
func (in *inflow) offer() (buffer roce.RemoteBuffer, ordinal uint64, ok bool) {
	if in.offered+receiveOffer > in.read+receiveRing {
		return buffer, 0, false
	}
	buffer, ordinal = in.remote.Slice(in.offered%receiveRing, receiveOffer), in.offered/receiveOffer
	in.offered += receiveOffer
	return buffer, ordinal, true
}

func (in *inflow) owesCredits() bool { return in.messages-in.granted >= credits/2 }

func (in *inflow) grant() notice {
	in.granted = in.messages
	return kindCredit | notice(in.messages+credits)
}

// outflow is the bookkeeping for the bytes that we send. They stay in the ring
// until they are acknowledged.
type outflow struct {
	ring          []byte
	acked, posted uint64
	unacked       int // messages

	table           []byte // written by the peer
	nextSlot        int
	offers          []roce.RemoteBuffer // oldest first; what is left of them
	messages, limit uint16
}

// credit takes the peer's grant, which came with an offer if it had any bytes.
// The peer leaves that slot alone until we have filled the buffer.
func (out *outflow) credit(limit, length int) error {
	out.limit = uint16(limit)
	if length == 0 {
		return nil
	}
	offer := parseOffer(out.table[out.nextSlot*offerLen:], tableOrder)
	if length != offerLen || offer.Length == 0 || len(out.offers) == tableSlots {
		return fmt.Errorf("%w: it offered a buffer that is empty, malformed or one too many", errProtocol)
	}
	out.offers, out.nextSlot = append(out.offers, offer), (out.nextSlot+1)%tableSlots
	return nil
}

func (out *outflow) ready() bool {
	return len(out.offers) > 0 && out.messages != out.limit && out.unacked < maxData && out.posted-out.acked < sendRing
}

// stage copies as much of p as one message can take, and returns the copy and
// where it goes. It needs ready.
func (out *outflow) stage(p []byte) (data []byte, to roce.RemoteBuffer) {
	at, to := out.posted%sendRing, out.offers[0]
	n := min(uint64(len(p)), maxChunk, to.Length, sendRing-at, sendRing-(out.posted-out.acked))
	data = out.ring[at : at+n]
	copy(data, p)
	if out.offers[0] = to.Slice(n, to.Length); n == to.Length {
		out.offers = append(out.offers[:0], out.offers[1:]...)
	}
	out.posted += n
	out.messages++
	out.unacked++
	return data, to
}

func (out *outflow) acknowledge(n int) {
	out.acked += uint64(n)
	out.unacked--
}
