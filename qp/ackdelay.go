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
	minRounds, maxRounds = 16, 1 << 13
)

type ackDelay struct {
	until      time.Duration // never, unless an ACK is being held
	heardAt    time.Duration
	unanswered bool
	wait       int // prompt rounds to go before ACKs are held
	penalty    int // the wait after the latest failed try
}

func newACKDelay() ackDelay { return ackDelay{until: never, wait: minRounds, penalty: minRounds} }

// heard is called for a request that asks for an ACK.
func (d *ackDelay) heard(now time.Duration, opcode bth.Opcode) {
	if d.unanswered || !opcode.Starts() {
		d.wait = max(d.wait, minRounds)
	}
	d.heardAt, d.unanswered = now, true
	if d.wait > 0 {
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
	d.unanswered = false
	switch {
	case now-d.heardAt >= promptReply:
		d.until, d.wait = never, max(d.wait, minRounds)
	case d.wait > 0:
		d.wait--
	case d.until-now <= ackHoldLimit-ackHoldUsual:
		// Sixteen successes save about what one failure costs, and undo it.
		d.until, d.penalty = never, max(d.penalty-d.penalty/8, minRounds)
	}
}

func (d *ackDelay) expire(now time.Duration) {
	if now >= d.until {
		d.penalty = min(8*d.penalty, maxRounds)
		d.until, d.wait = never, d.penalty
	}
}
