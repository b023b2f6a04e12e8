package mad

import (
	"fmt"

	"github.com/goroce/goroce/bth"
)

// SIDRRequest, "service ID resolution", asks which UD queue pair gives a service.
type SIDRRequest struct {
	RequestID CommID
	PKey      bth.PKey
	ServiceID ServiceID
	Private   [216]byte // under RDMA-CM, opens with an [IPHeader]
}

// Attribute returns AttrSIDRRequest.
func (*SIDRRequest) Attribute() Attribute { return AttrSIDRRequest }

func (m *SIDRRequest) layout(c codec) {
	number(c, 0, 4, &m.RequestID)
	number(c, 4, 2, &m.PKey)
	number(c, 8, 8, &m.ServiceID)
	c.bytes(16, m.Private[:])
}

// SIDRReply answers a SIDRRequest.
type SIDRReply struct {
	RequestID CommID
	Status    SIDRStatus
	QPN       bth.QPN
	ServiceID ServiceID
	QKey      bth.QKey
	Info      [72]byte
	InfoLen   uint8 // as sent, so possibly more than Info holds
	Private   [136]byte
}

// Attribute returns AttrSIDRReply.
func (*SIDRReply) Attribute() Attribute { return AttrSIDRReply }

func (m *SIDRReply) layout(c codec) {
	number(c, 0, 4, &m.RequestID)
	number(c, 4, 1, &m.Status)
	number(c, 5, 1, &m.InfoLen)
	number(c, 8, 3, &m.QPN)
	number(c, 12, 8, &m.ServiceID)
	number(c, 20, 4, &m.QKey)
	c.bytes(24, m.Info[:])
	c.bytes(96, m.Private[:])
}

// A SIDRStatus is the outcome of a look-up.
type SIDRStatus uint8

// The outcomes.
const (
	SIDROK SIDRStatus = iota
	SIDRNoListener
	SIDRRejected
	SIDRNoQP
	SIDRRedirect
	SIDRClassVersion
)

// String returns the outcome in plain words.
func (s SIDRStatus) String() string {
	switch {
	case s == SIDROK:
		return "found"
	case s > SIDRClassVersion:
		return fmt.Sprintf("unknown status %d", uint8(s))
	}
	return s.Reason().String()
}

// Reason returns the reason for which a REJ would say the same as a status
// other than SIDROK.
func (s SIDRStatus) Reason() Reason {
	switch s {
	case SIDRNoListener:
		return ReasonNoListener
	case SIDRRejected:
		return ReasonConsumer
	case SIDRNoQP:
		return ReasonNoQP
	case SIDRRedirect:
		return reasonRedirect
	case SIDRClassVersion:
		return ReasonClassVersion
	}
	return ReasonUnsupported
}
