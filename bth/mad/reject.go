package mad

import "fmt"

// REJ refuses or abandons a connection. Either ID is zero if the sender does
// not have it.
type REJ struct {
	IDs
	Subject Subject
	Reason  Reason
	// Info depends on the reason. With ReasonTimeout it is the sender's GUID,
	// and with ReasonInvalidMTU the top four bits are an acceptable MTU code.
	Info    [72]byte
	InfoLen uint8 // as sent, so possibly more than Info holds
	Private [148]byte
}

// Attribute returns AttrREJ.
func (*REJ) Attribute() Attribute { return AttrREJ }

func (m *REJ) layout(c codec) {
	m.IDs.layout(c)
	masked(c, 8, 0xC0, &m.Subject)
	masked(c, 9, 0xFE, &m.InfoLen)
	number(c, 10, 2, &m.Reason)
	c.bytes(12, m.Info[:])
	c.bytes(84, m.Private[:])
}

// A Reason says why a connection was refused.
type Reason uint16

// The reasons that arise on RoCE.
const (
	ReasonNoQP               Reason = 1
	ReasonNoResources        Reason = 3
	ReasonTimeout            Reason = 4
	ReasonUnsupported        Reason = 5
	ReasonInvalidCommID      Reason = 6
	ReasonNoListener         Reason = 8 // "invalid service ID"
	ReasonInvalidTransport   Reason = 9
	ReasonStale              Reason = 10
	ReasonInvalidGID         Reason = 12
	ReasonInvalidAltGID      Reason = 18
	reasonRedirect           Reason = 24
	ReasonInvalidMTU         Reason = 26
	ReasonResponderResources Reason = 27
	ReasonConsumer           Reason = 28
	ReasonClassVersion       Reason = 31
)

var reasons = map[Reason]string{
	ReasonNoQP:               "no queue pair is available",
	2:                        "no end-to-end context is available",
	ReasonNoResources:        "out of resources",
	ReasonTimeout:            "gave up waiting",
	ReasonUnsupported:        "the request is not supported",
	ReasonInvalidCommID:      "no such connection",
	7:                        "the communication instance is not valid",
	ReasonNoListener:         "nobody is listening on that port",
	ReasonInvalidTransport:   "the transport is not supported",
	ReasonStale:              "that queue pair still has an older connection",
	11:                       "no such reliable datagram channel",
	ReasonInvalidGID:         "the addresses in the request are not usable",
	13:                       "the LID is not acceptable",
	14:                       "the service level is not acceptable",
	15:                       "the traffic class is not acceptable",
	16:                       "the hop limit is not acceptable",
	17:                       "the packet rate is not acceptable",
	ReasonInvalidAltGID:      "the alternate path's addresses are not usable",
	19:                       "the alternate path's LID is not acceptable",
	20:                       "the alternate path's service level is not acceptable",
	21:                       "the alternate path's traffic class is not acceptable",
	22:                       "the alternate path's hop limit is not acceptable",
	23:                       "the alternate path's packet rate is not acceptable",
	reasonRedirect:           "redirected to another port and connection manager",
	25:                       "redirected to another port",
	ReasonInvalidMTU:         "the path MTU cannot be carried",
	ReasonResponderResources: "too few responder resources for READs and atomics",
	ReasonConsumer:           "refused by the program",
	29:                       "the RNR retry count is not acceptable",
	30:                       "the communication ID is already in use",
	ReasonClassVersion:       "the connection manager's class version is not supported",
	32:                       "the flow label is not acceptable",
	33:                       "the alternate path's flow label is not acceptable",
	35:                       "a vendor option is not supported",
}

// String returns the reason in plain words.
func (r Reason) String() string {
	if words, ok := reasons[r]; ok {
		return words
	}
	return fmt.Sprintf("unknown reason %d", uint16(r))
}
