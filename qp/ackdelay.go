package qp

import (
	"time"

	"github.com/goroce/goroce/bth"
)

// In a brisk exchange of small messages half of all packets are ACKs, and in
// software an ACK costs as much as a message. If the peer does not wait for
// them, one can cover several rounds. Only trying tells, so a try that leaves
// the peer waiting makes the next one rare.

const (
	// promptReply is how soon a request of ours must follow the peer's to
	// count as its answer.
	promptReply = 20 * time.Microsecond
	// An ACK that is ackHoldUsual old leaves behind our next request, and at
	// ackHoldLimit by itself.
	ackHoldUsual = 60 * time.Microsecond
	ackHoldLimit = 100 * time.Microsecond
	// The range of the number of prompt rounds before ACKs are held.
	minRounds, maxRounds = 32, 1 << 16
)

type ackDelay struct {
	until      time.Duration // never, unless an ACK is being held
	heardAt    time.Duration
	unanswered bool
	rounds     int // prompt ones in a row
	needed     int
}

// heard is called for a request that asks for an ACK.
func (d *ackDelay) heard(now time.Duration, opcode bth.Opcode) {
	if d.unanswered || !opcode.Starts() {
		d.rounds = 0
	}
	d.heardAt, d.unanswered = now, true
	if d.rounds < max(d.needed, minRounds) {
		d.until = never
	} else if d.until == never {
		d.until = now + ackHoldLimit
	}
}

// spoke is called when requests of ours have left.
func (d *ackDelay) spoke(now time.Duration) {
	if !d.unanswered {
		return
	}
	d.unanswered, d.rounds = false, min(d.rounds+1, maxRounds)
	if now-d.heardAt >= promptReply {
		d.rounds, d.until = 0, never
	} else if d.until-now <= ackHoldLimit-ackHoldUsual {
		d.until, d.needed = never, d.needed-d.needed/64
	}
}

func (d *ackDelay) expire(now time.Duration) {
	if now >= d.until {
		d.until, d.rounds, d.needed = never, 0, min(8*max(d.needed, minRounds), maxRounds)
	}
}
