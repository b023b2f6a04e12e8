package mad

import (
	"fmt"
	"net/netip"

	"github.com/goroce/goroce/bth"
)

// A CommID is a communication ID: one side's name for a connection.
type CommID uint32

func (id CommID) String() string { return fmt.Sprintf("0x%08x", uint32(id)) }

// A GUID identifies a device.
type GUID uint64

func (g GUID) String() string {
	return fmt.Sprintf("%04x:%04x:%04x:%04x", uint16(g>>48), uint16(g>>32), uint16(g>>16), uint16(g))
}

// IDs opens every message about a connection but the REQ.
type IDs struct {
	LocalID, RemoteID CommID
}

func (ids *IDs) layout(c codec) {
	number(c, 0, 4, &ids.LocalID)
	number(c, 4, 4, &ids.RemoteID)
}

// PermissiveLID stands where a LID would, as RoCE has none.
const PermissiveLID = 0xFFFF

// A Path is a route proposed in a REQ.
type Path struct {
	LocalLID, RemoteLID uint16
	// The GIDs have IPv4 in the 4-byte form. A GID of zeros is the zero Addr.
	LocalGID, RemoteGID netip.Addr
	FlowLabel           uint32
	PacketRate          uint8
	TrafficClass        bth.TrafficClass
	HopLimit            uint8
	ServiceLevel        uint8
	SubnetLocal         bool
	AckTimeout          bth.Timeout // for the receiver's QP
}

func (p *Path) layout(c codec) {
	number(c, 0, 2, &p.LocalLID)
	number(c, 2, 2, &p.RemoteLID)
	c.gid(4, &p.LocalGID)
	c.gid(20, &p.RemoteGID)
	label := p.FlowLabel << 4
	number(c, 36, 3, &label)
	if !c.write {
		p.FlowLabel = label >> 4
	}
	masked(c, 39, 0x3F, &p.PacketRate)
	number(c, 40, 1, &p.TrafficClass)
	number(c, 41, 1, &p.HopLimit)
	masked(c, 42, 0xF0, &p.ServiceLevel)
	c.flag(42, 0x08, &p.SubnetLocal)
	masked(c, 43, 0xF8, &p.AckTimeout)
}

// REQ asks for a connection.
type REQ struct {
	LocalID   CommID
	VendorID  uint32 // of enhanced connection establishment; 24 bits
	ServiceID ServiceID
	GUID      GUID
	QKey      bth.QKey
	QPN       bth.QPN
	// StartingPSN is the first PSN that the sender expects to receive.
	StartingPSN bth.PSN
	// ResponderResources is how many READs and atomics the sender can serve at
	// once, and InitiatorDepth how many it wants to have outstanding.
	ResponderResources, InitiatorDepth uint8
	// RemoteTimeout is how long the sender waits for an answer, and
	// LocalTimeout how long the receiver should.
	RemoteTimeout, LocalTimeout bth.Timeout
	MaxCMRetries                uint8
	// Transport is RC or UC. The two other values that the field can hold,
	// 0x40 and 0x60, stand for reliable datagrams and nothing.
	Transport         bth.Transport
	ExtendedTransport uint8
	FlowControl       bool
	SRQ               bool // the sender's QP uses a shared receive queue
	RetryCount        uint8
	RNRRetryCount     uint8 // for the receiver's QP
	PKey              bth.PKey
	MTUCode           uint8 // see [bth.MTUFromCode]
	Path              Path
	AlternatePath     Path     // all zero if there is none
	Private           [92]byte // under RDMA-CM, opens with an [IPHeader]
}

// Attribute returns AttrREQ.
func (*REQ) Attribute() Attribute { return AttrREQ }

func (m *REQ) layout(c codec) {
	number(c, 0, 4, &m.LocalID)
	number(c, 5, 3, &m.VendorID)
	number(c, 8, 8, &m.ServiceID)
	number(c, 16, 8, &m.GUID)
	number(c, 28, 4, &m.QKey)
	number(c, 32, 3, &m.QPN)
	number(c, 35, 1, &m.ResponderResources)
	number(c, 39, 1, &m.InitiatorDepth)
	masked(c, 43, 0xF8, &m.RemoteTimeout)
	transport := m.Transport >> 5
	masked(c, 43, 0x06, &transport)
	if !c.write {
		m.Transport = transport << 5
	}
	c.flag(43, 0x01, &m.FlowControl)
	number(c, 44, 3, &m.StartingPSN)
	masked(c, 47, 0xF8, &m.LocalTimeout)
	masked(c, 47, 0x07, &m.RetryCount)
	number(c, 48, 2, &m.PKey)
	masked(c, 50, 0xF0, &m.MTUCode)
	masked(c, 50, 0x07, &m.RNRRetryCount)
	masked(c, 51, 0xF0, &m.MaxCMRetries)
	c.flag(51, 0x08, &m.SRQ)
	masked(c, 51, 0x07, &m.ExtendedTransport)
	m.Path.layout(c.from(52))
	m.AlternatePath.layout(c.from(96))
	c.bytes(140, m.Private[:])
}

// REP accepts a connection. Fields that a [REQ] has too mean the same.
type REP struct {
	IDs
	VendorID                           uint32
	GUID                               GUID
	QKey                               bth.QKey
	QPN                                bth.QPN
	StartingPSN                        bth.PSN
	ResponderResources, InitiatorDepth uint8
	TargetAckDelay                     bth.Timeout // the longest that the sender takes to acknowledge
	Failover                           uint8       // 0 accepts the alternate path, if any
	FlowControl                        bool
	SRQ                                bool
	RNRRetryCount                      uint8
	Private                            [196]byte
}

// Attribute returns AttrREP.
func (*REP) Attribute() Attribute { return AttrREP }

func (m *REP) layout(c codec) {
	m.IDs.layout(c)
	number(c, 8, 4, &m.QKey)
	number(c, 12, 3, &m.QPN)
	number(c, 20, 3, &m.StartingPSN)
	// The vendor ID fills the bytes left over beside three 24-bit fields.
	for i, offset := range [...]int{23, 19, 15} {
		part := uint8(m.VendorID >> (8 * i))
		number(c, offset, 1, &part)
		if !c.write {
			m.VendorID |= uint32(part) << (8 * i)
		}
	}
	number(c, 24, 1, &m.ResponderResources)
	number(c, 25, 1, &m.InitiatorDepth)
	masked(c, 26, 0xF8, &m.TargetAckDelay)
	masked(c, 26, 0x06, &m.Failover)
	c.flag(26, 0x01, &m.FlowControl)
	masked(c, 27, 0xE0, &m.RNRRetryCount)
	c.flag(27, 0x10, &m.SRQ)
	number(c, 28, 8, &m.GUID)
	c.bytes(36, m.Private[:])
}

// RTU, "ready to use", confirms a REP.
type RTU struct {
	IDs
	Private [224]byte
}

// Attribute returns AttrRTU.
func (*RTU) Attribute() Attribute { return AttrRTU }

func (m *RTU) layout(c codec) {
	m.IDs.layout(c)
	c.bytes(8, m.Private[:])
}

// A Subject is the message that an MRA or a REJ answers.
type Subject uint8

// The subjects.
const (
	SubjectREQ Subject = iota
	SubjectREP
	SubjectOther
)

func (s Subject) String() string { return [...]string{"REQ", "REP", "other"}[min(s, SubjectOther)] }

// MRA, "message receipt acknowledgement", asks the peer to wait longer.
type MRA struct {
	IDs
	Subject        Subject
	ServiceTimeout bth.Timeout
	Private        [222]byte
}

// Attribute returns AttrMRA.
func (*MRA) Attribute() Attribute { return AttrMRA }

func (m *MRA) layout(c codec) {
	m.IDs.layout(c)
	masked(c, 8, 0xC0, &m.Subject)
	masked(c, 9, 0xF8, &m.ServiceTimeout)
	c.bytes(10, m.Private[:])
}

// DREQ asks to end a connection.
type DREQ struct {
	IDs
	RemoteQPN bth.QPN // the receiver's
	Private   [220]byte
}

// Attribute returns AttrDREQ.
func (*DREQ) Attribute() Attribute { return AttrDREQ }

func (m *DREQ) layout(c codec) {
	m.IDs.layout(c)
	number(c, 8, 3, &m.RemoteQPN)
	c.bytes(12, m.Private[:])
}

// DREP confirms a DREQ.
type DREP struct {
	IDs
	Private [224]byte
}

// Attribute returns AttrDREP.
func (*DREP) Attribute() Attribute { return AttrDREP }

func (m *DREP) layout(c codec) {
	m.IDs.layout(c)
	c.bytes(8, m.Private[:])
}
