package verbs

import (
	"context"
	"fmt"
	"strings"

	"github.com/goroce/goroce/bth"
)

// Work is a send work request.
type Work struct {
	ID    uint64
	Op    Op
	Flags Flags
	SGL   []SGE

	Imm        uint32   // big-endian on the wire
	Invalidate bth.RKey // SendInvalidate, LocalInvalidate

	RemoteAddr         uint64
	RKey               bth.RKey
	Compare, Swap, Add uint64

	// UD only.
	AH        AH
	RemoteQPN bth.QPN
	QKey      bth.QKey
}

func formatSGL(sgl []SGE) string {
	entries := make([]string, len(sgl))
	for i, e := range sgl {
		entries[i] = fmt.Sprintf("%d:%d:%d", e.Addr, e.Length, e.LKey)
	}
	return strings.Join(entries, ",")
}

// Post posts a send work request.
func (q QP) Post(w Work) error {
	if w.Op == FetchAdd {
		w.Compare = w.Add // libibverbs has one field for both
	}
	return q.agent.do("send qp=%d wr=%d opcode=%d flags=%d sgl=%s imm=%d invalidate=%d raddr=%d rkey=%d compare=%d swap=%d ah=%d dest_qpn=%d qkey=%d",
		q.ID, w.ID, w.Op, w.Flags^Unsignalled, formatSGL(w.SGL), w.Imm, w.Invalidate,
		w.RemoteAddr, w.RKey, w.Compare, w.Swap, w.AH.ID, w.RemoteQPN, w.QKey)
}

// Bind posts a signalled request to bind a window of either type to part of a
// region, and returns the key that it will have. No bytes unbind type 1.
func (q QP) Bind(id uint64, w Window, mr MR, part Memory, access Access) (bth.RKey, error) {
	r, err := q.agent.Call("bind qp=%d wr=%d flags=2 mw=%d mr=%d addr=%d length=%d access=%d",
		q.ID, id, w.ID, mr.ID, part.Addr, part.Length, access)
	return bth.RKey(r.Uint("rkey")), err
}

// Receive posts a receive.
func (q QP) Receive(id uint64, sgl ...SGE) error {
	return q.agent.do("recv qp=%d wr=%d sgl=%s", q.ID, id, formatSGL(sgl))
}

// Receive posts a receive.
func (s SRQ) Receive(id uint64, sgl ...SGE) error {
	return s.agent.do("recv srq=%d wr=%d sgl=%s", s.ID, id, formatSGL(sgl))
}

// Completion is a work completion. After a failure, only the first three
// fields are set.
type Completion struct {
	ID     uint64
	Status Status
	QPN    bth.QPN

	Done                           Done
	Length                         int
	HasGRH, HasImm, HasInvalidated bool
	Imm                            uint32
	Invalidated                    bth.RKey
	SourceQPN                      bth.QPN // UD
}

// CQ is a completion queue.
type CQ struct{ object }

// NewCQ makes a completion queue.
func (a *Agent) NewCQ(depth int) (CQ, error) {
	o, _, err := a.create("cq depth=%d", depth)
	return CQ{o}, err
}

// Poll returns the next completion, if there is one.
func (cq CQ) Poll() (Completion, bool, error) { return cq.poll("") }

// PollExact is Poll without the agent's correction of rxe's flag for an
// invalidation: it reports what any other program would see.
func (cq CQ) PollExact() (Completion, bool, error) { return cq.poll("exact=1") }

func (cq CQ) poll(words string) (Completion, bool, error) {
	r, err := cq.agent.Call("poll cq=%d %s", cq.ID, words)
	flags := r.Uint("flags")
	return Completion{
		ID: r.Uint("wr"), Status: Status(r.Uint("status")), QPN: bth.QPN(r.Uint("qpn")),
		Done: Done(r.Uint("opcode")), Length: r.Int("length"),
		HasGRH: flags&1 != 0, HasImm: flags&2 != 0, HasInvalidated: flags&8 != 0,
		Imm: uint32(r.Uint("imm")), Invalidated: bth.RKey(r.Uint("invalidated")), SourceQPN: bth.QPN(r.Uint("src_qpn")),
	}, len(r) > 0, err
}

// Wait waits for the next completion.
func (cq CQ) Wait(ctx context.Context) (Completion, error) { return await(ctx, cq.Poll) }

// Arm asks for one notification: of the next completion, or of the next
// solicited or failed one.
func (cq CQ) Arm(solicitedOnly bool) error {
	if solicitedOnly {
		return cq.agent.do("arm cq=%d solicited=1", cq.ID)
	}
	return cq.agent.do("arm cq=%d", cq.ID)
}

// Notified returns the number of notifications since the last call.
func (cq CQ) Notified() (int, error) {
	r, err := cq.agent.Call("notified cq=%d", cq.ID)
	return r.Int("count"), err
}
