package verbs

import "strconv"

// The values here are those of libibverbs.

// Access is a set of rights. Bits without a name here pass through too.
type Access uint32

// Rights of regions, windows and QPs.
const (
	LocalWrite Access = 1 << iota
	RemoteWrite
	RemoteRead
	RemoteAtomic
	BindWindow
	ZeroBased

	FlushGlobal     Access = 1 << 8
	FlushPersistent Access = 1 << 9

	RemoteAll = RemoteWrite | RemoteRead | RemoteAtomic
)

// State is a QP's state.
type State int

// QP states.
const (
	StateReset State = iota
	StateInit
	StateRTR
	StateRTS
	StateSQD
	StateSQE
	StateError
)

func (s State) String() string {
	return name(int(s), "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR")
}

// Op is the operation of a send work request.
type Op int

// Operations.
const (
	Write Op = iota
	WriteImm
	Send
	SendImm
	Read
	CompareSwap
	FetchAdd
	LocalInvalidate
	_ // see QP.Bind
	SendInvalidate
)

// Flags modify a send work request.
type Flags uint32

// Flags. The zero value is signalled, unlike libibverbs'.
const (
	Fence Flags = 1 << iota
	Unsignalled
	Solicited
	Inline
)

// Status is a completion's status.
type Status int

// Statuses.
const (
	Success Status = iota
	LocalLengthError
	LocalQPOperationError
	_
	LocalProtectionError
	Flushed
	WindowBindError
	BadResponse
	LocalAccessError
	RemoteInvalidRequest
	RemoteAccessError
	RemoteOperationError
	RetryExceeded
	RNRRetryExceeded
)

func (s Status) String() string {
	return name(int(s), "SUCCESS", "LOC_LEN_ERR", "LOC_QP_OP_ERR", "LOC_EEC_OP_ERR", "LOC_PROT_ERR",
		"WR_FLUSH_ERR", "MW_BIND_ERR", "BAD_RESP_ERR", "LOC_ACCESS_ERR", "REM_INV_REQ_ERR", "REM_ACCESS_ERR",
		"REM_OP_ERR", "RETRY_EXC_ERR", "RNR_RETRY_EXC_ERR", "LOC_RDD_VIOL_ERR", "REM_INV_RD_REQ_ERR",
		"REM_ABORT_ERR", "INV_EECN_ERR", "INV_EEC_STATE_ERR", "FATAL_ERR", "RESP_TIMEOUT_ERR", "GENERAL_ERR")
}

// Done says what a successful completion completes.
type Done int

// Kinds of completion.
const (
	DoneSend Done = iota
	DoneWrite
	DoneRead
	DoneCompareSwap
	DoneFetchAdd
	DoneBind
	DoneLocalInvalidate

	DoneReceive  Done = 128
	DoneWriteImm Done = 129 // a receive used up by a WRITE with immediate
)

// EventType is the type of an asynchronous event.
type EventType int

// Event types.
const (
	EventCQError EventType = iota
	EventQPFatal
	EventQPRequestError
	EventQPAccessError
	EventEstablished
	EventDrained

	EventSRQLimit EventType = 15
	EventLastWQE  EventType = 16
)

func name(n int, names ...string) string {
	if n >= 0 && n < len(names) {
		return names[n]
	}
	return strconv.Itoa(n)
}
