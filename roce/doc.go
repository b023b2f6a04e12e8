// Package roce is RDMA over RoCEv2 in user space, wire-compatible with Linux
// Soft-RoCE (rxe). It needs no privilege, kernel module or cgo.
//
// Most programs [Dial] or [Listen], and use the blocking calls of a [Conn]. To
// choose the link or any setting, [Open] a [Device] and dial or listen on that.
// Package rsocket has net.Conn, and rocetest connections for tests.
//
// Everything here is safe for concurrent use. Closing a thing closes what
// depends on it, so closing the device releases everything. Closing it again
// does nothing.
//
// # The verbs
//
// A [PD] holds memory regions ([MR]) and queue pairs ([QP]); work is posted to
// a QP, and its completions are read from a [CQ]. Without the error checks:
//
//	device, _ := roce.Open(roce.Config{})
//	pd, _ := device.AllocPD()
//	cq, _ := device.CreateCQ(256)
//	q, _ := pd.CreateQP(roce.QPConfig{SendCQ: cq})
//	q.PostRecv(roce.RecvWR{ID: 1, Local: roce.SGE{Data: inbox}})
//	q.Connect(peer, roce.ConnectOptions{}) // or dial with ConnConfig.QP
//	q.PostSend(roce.SendWR{ID: 2, Op: roce.OpSend, Local: roce.SGE{Data: message}})
//	n, _ := cq.Wait(ctx, completions)
//
// For datagrams, set the Transport bth.UD and a QKey in [QPConfig], and give
// each [SendWR] a [Destination] instead of connecting. A datagram starts at
// offset bth.GRHLen of the receive buffer, and its [Completion] names the sender.
//
// # Memory
//
// A buffer belongs to the device from the moment its work request is posted
// until the completion is read. For unsignalled work, that is the completion
// of any later request on the same queue.
//
// A peer's WRITE or READ is a plain copy, made by whichever goroutine runs the
// device at the time. It happens before any of these returns:
//
//   - a completion for a message that the peer sent afterwards on that queue
//     pair (for a READ, sent after the READ had completed there);
//   - [MR.Close], after which the memory is never touched again;
//   - [MR.Do] and [MR.WaitUntil], which look at a region with the device
//     stopped, and so are the way to watch memory that a peer is changing.
//
// A peer's atomics are also atomic towards package sync/atomic.
//
// # Who does the work
//
// Posting sends at once, on the caller's goroutine; only while packets are in
// flight may it leave that to the next poll, or at most to a millisecond later.
// Polling or waiting on a CQ receives. A background goroutine for each of the
// link's queues serves peers and timers while nobody polls, and an idle device
// uses no CPU.
package roce
