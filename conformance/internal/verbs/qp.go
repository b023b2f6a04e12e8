package verbs

import (
	"cmp"
	"fmt"
	"net/netip"

	"github.com/goroce/goroce/bth"
)

// QPConfig describes a QP to make. Zero depths mean 128, and zero SGEs 4.
type QPConfig struct {
	Transport            bth.Transport
	SendCQ, RecvCQ       CQ  // a zero RecvCQ means SendCQ
	SRQ                  SRQ // optional
	SendDepth, RecvDepth int
	SGEs, Inline         int
}

// QP is a queue pair.
type QP struct {
	object
	QPN       bth.QPN
	Transport bth.Transport
}

// NewQP makes a QP, in the state RESET.
func (pd PD) NewQP(c QPConfig) (QP, error) {
	qpType := map[bth.Transport]int{bth.RC: 2, bth.UC: 3, bth.UD: 4}[c.Transport]
	o, r, err := pd.agent.create("qp pd=%d type=%d send_cq=%d recv_cq=%d srq=%d send_depth=%d recv_depth=%d sges=%d inline=%d",
		pd.ID, qpType, c.SendCQ.ID, cmp.Or(c.RecvCQ.ID, c.SendCQ.ID), c.SRQ.ID,
		cmp.Or(c.SendDepth, 128), cmp.Or(c.RecvDepth, 128), cmp.Or(c.SGEs, 4), c.Inline)
	return QP{o, bth.QPN(r.Uint("qpn")), c.Transport}, err
}

// Path says how packets get from the agent's device to its peer.
type Path struct {
	Local, Remote netip.Addr // Local is the device's; it picks the GID
	HopLimit      uint8      // 64 if zero
	TrafficClass  uint8
	FlowLabel     uint32
}

func (p Path) words(d Device) (string, error) {
	index, err := d.GIDIndex(p.Local)
	return fmt.Sprintf("gid=%x gid_index=%d hop_limit=%d traffic_class=%d flow_label=%d",
		p.Remote.As16(), index, cmp.Or(p.HopLimit, 64), p.TrafficClass, p.FlowLabel), err
}

// Attributes are those of a QP, from the agent's point of view. Each
// transition takes the ones that it and the transport need. A zero is passed
// as it is: no rights, no timeout, no retry.
type Attributes struct {
	// For INIT.
	Access Access   // RC, UC
	QKey   bth.QKey // UD

	// For RTR: RC and UC, the last two RC only.
	Path            Path
	MTU             bth.MTU
	RemoteQPN       bth.QPN
	ReceivePSN      bth.PSN
	RNRTimer        bth.RNRTimer
	MaxDestRdAtomic int

	// For RTS: all but the first RC only.
	SendPSN         bth.PSN
	Timeout         bth.Timeout
	Retry, RNRRetry int
	MaxRdAtomic     int
}

// Init takes the QP from RESET to INIT.
func (q QP) Init(a Attributes) error {
	if q.Transport == bth.UD {
		return q.modify(StateInit, fmt.Sprintf("port=1 qkey=%d", a.QKey))
	}
	return q.modify(StateInit, fmt.Sprintf("port=1 access=%d", a.Access))
}

// ReadyToReceive takes the QP from INIT to RTR.
func (q QP) ReadyToReceive(a Attributes) error {
	if q.Transport == bth.UD {
		return q.modify(StateRTR, "")
	}
	words, err := a.Path.words(q.agent.Device)
	if err != nil {
		return err
	}
	words += fmt.Sprintf(" mtu=%d dest_qpn=%d rq_psn=%d", a.MTU.Code(), a.RemoteQPN, a.ReceivePSN)
	if q.Transport == bth.RC {
		words += fmt.Sprintf(" rnr_timer=%d max_dest_rd_atomic=%d", a.RNRTimer, a.MaxDestRdAtomic)
	}
	return q.modify(StateRTR, words)
}

// ReadyToSend takes the QP from RTR to RTS.
func (q QP) ReadyToSend(a Attributes) error {
	words := fmt.Sprintf("sq_psn=%d", a.SendPSN)
	if q.Transport == bth.RC {
		words += fmt.Sprintf(" timeout=%d retry=%d rnr_retry=%d max_rd_atomic=%d", a.Timeout, a.Retry, a.RNRRetry, a.MaxRdAtomic)
	}
	return q.modify(StateRTS, words)
}

// Connect takes the QP from RESET to RTS.
func (q QP) Connect(a Attributes) error {
	for _, step := range []func(Attributes) error{q.Init, q.ReadyToReceive, q.ReadyToSend} {
		if err := step(a); err != nil {
			return err
		}
	}
	return nil
}

// SetState makes a transition that needs no attributes: to RESET, ERR, SQD
// (with its event), or from there back to RTS.
func (q QP) SetState(state State) error {
	if state == StateSQD {
		return q.modify(state, "notify_drained=1")
	}
	return q.modify(state, "")
}

func (q QP) modify(state State, words string) error {
	if err := q.agent.do("modify qp=%d state=%d %s", q.ID, state, words); err != nil {
		return fmt.Errorf("taking a QP to %v: %w", state, err)
	}
	return nil
}

// State asks the device for the QP's state.
func (q QP) State() (State, error) {
	r, err := q.agent.Call("query qp=%d", q.ID)
	return State(r.Uint("state")), err
}

// Attach attaches a UD QP to a multicast group.
func (q QP) Attach(group netip.Addr) error {
	return q.agent.do("attach qp=%d gid=%x", q.ID, group.As16())
}

// Detach undoes Attach.
func (q QP) Detach(group netip.Addr) error {
	return q.agent.do("detach qp=%d gid=%x", q.ID, group.As16())
}

// AH is an address handle.
type AH struct{ object }

// NewAH makes an address handle.
func (pd PD) NewAH(path Path) (AH, error) {
	words, err := path.words(pd.agent.Device)
	if err != nil {
		return AH{}, err
	}
	o, _, err := pd.agent.create("ah pd=%d %s", pd.ID, words)
	return AH{o}, err
}

// SRQ is a shared receive queue.
type SRQ struct{ object }

// NewSRQ makes a shared receive queue, with 4 SGEs for each receive.
func (pd PD) NewSRQ(depth int) (SRQ, error) {
	o, _, err := pd.agent.create("srq pd=%d depth=%d sges=4", pd.ID, depth)
	return SRQ{o}, err
}

// SetLimit arms EventSRQLimit.
func (s SRQ) SetLimit(limit int) error { return s.agent.do("limit srq=%d limit=%d", s.ID, limit) }
