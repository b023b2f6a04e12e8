// Package qp is the RoCEv2 transport protocol: the requester and responder of
// a queue pair, loss recovery, congestion control and memory keys.
// Applications use it through package roce.
//
// It opens no socket, reads no clock and starts no goroutine, so the same code
// runs on a NIC, in a simulation and in a lesson. A driver feeds a [QP] with
// [QP.PostSend], [QP.Receive] and [QP.Expire]. After each it asks
// [QP.HasRequests] and [QP.HasResponses], draws packets out with
// [QP.SendRequests] and [QP.SendResponses], and notes [QP.Deadline]. Times are
// readings of any monotonic clock.
//
// The driver must serialise the calls on one QP. Different QPs may run at
// once, even if they share a [RecvQueue] or [Keys], but none may run while
// keys are added or removed.
package qp

import (
	"math"
	"time"
)

// never is the deadline of a timer that is off.
const never = time.Duration(math.MaxInt64)

// Limits on one queue pair.
const (
	MaxQueueDepth = 1 << 16 // work requests in a queue
	MaxSGE        = 32      // buffers in a work request
	MaxInline     = 4096    // bytes in an inline message
	MaxReadDepth  = 128     // READs and atomics in progress, in each direction
)
