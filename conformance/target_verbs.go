package conformance

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/goroce/goroce/bth"
	"github.com/goroce/goroce/bth/mad"
	"github.com/goroce/goroce/conformance/internal/verbs"
	"github.com/goroce/goroce/transport"
)

// Verbs returns a target for any device that libibverbs can open, whose address
// is at the end of path. The command, such as ssh host ./roce-agent, runs the
// program of package agent on the device's machine until the target is closed;
// ctx bounds only its start. The device is NAME, NAME:PORT, or empty for the first.
func Verbs(ctx context.Context, link transport.Link, path transport.Path, device string, command ...string) (*Target, error) {
	agent, err := startAgent(ctx, func(life context.Context) (*verbs.Agent, error) {
		return verbs.StartCommand(life, device, command...)
	})
	if err != nil {
		return nil, err
	}
	return verbsTarget(agent, link, path)
}

// startAgent lets an agent outlive ctx once it has started, so that the cases of
// an interrupted run can still release what they hold.
func startAgent(ctx context.Context, start func(life context.Context) (*verbs.Agent, error)) (*verbs.Agent, error) {
	life, kill := context.WithCancel(context.WithoutCancel(ctx))
	defer context.AfterFunc(ctx, kill)()
	return start(life)
}

// verbsTarget closes the agent with the target, or at once if it fails.
func verbsTarget(agent *verbs.Agent, link transport.Link, path transport.Path) (*Target, error) {
	if _, err := agent.Device.GIDIndex(path.Dst); err != nil {
		return nil, errors.Join(err, agent.Close())
	}
	probe, err := agent.NewCM()
	withCM := err == nil && probe.Destroy() == nil
	return &Target{
		name: printable(agent.Device.Name) + " at " + path.Dst.String(), link: link, path: path,
		driver: verbsDriver{agent, path.Dst, withCM}, close: agent.Close,
		features: hasSoftware | hasRead | hasCM | hasAtomics.when(agent.Device.Atomics) |
			hasFlush.when(agent.Device.Flush) | hasAtomicWrite.when(agent.Device.AtomicWrite),
	}, nil
}

type verbsDriver struct {
	agent  *verbs.Agent
	addr   netip.Addr
	withCM bool
}

// rights leaves out what the device does not have, since it would refuse that.
func (d verbsDriver) rights(access Access) (rights verbs.Access) {
	if !d.agent.Device.Atomics {
		access &^= RemoteAtomic
	}
	for ours, theirs := range map[Access]verbs.Access{
		RemoteWrite: verbs.RemoteWrite, RemoteRead: verbs.RemoteRead, RemoteAtomic: verbs.RemoteAtomic, remoteFlush: verbs.FlushGlobal,
	} {
		if access&ours != 0 {
			rights |= theirs
		}
	}
	return rights
}

// A destroyer is any of the agent's objects.
type destroyer interface{ Destroy() error }

type verbsEndpoint struct {
	verbsDriver
	ctx     context.Context
	peer    peer
	objects []destroyer // in the order of their making
	extra   map[bth.RKey]verbs.MR

	pd verbs.PD
	mr verbs.MR
	cq verbs.CQ
	qp verbs.QP
	ah verbs.AH
}

// keep notes an object for close, if it was made.
func (e *verbsEndpoint) keep(object destroyer, err error) error {
	if err == nil {
		e.objects = append(e.objects, object)
	}
	return err
}

func (d verbsDriver) open(ctx context.Context, s Setup, p peer) (endpoint, error) {
	device := d.agent.Device
	if s.MTU > device.MTU {
		return nil, unsupportedError(fmt.Sprintf("path MTU %d, and the port has %d", s.MTU, device.MTU))
	}
	if int(s.Depth) > min(device.MaxRdAtomic, device.MaxDestRdAtomic) {
		return nil, unsupportedError(fmt.Sprintf("a READ depth of %d", s.Depth))
	}
	e := &verbsEndpoint{verbsDriver: d, ctx: ctx, peer: p, extra: map[bth.RKey]verbs.MR{}}
	if err := e.build(s); err != nil {
		return nil, errors.Join(err, e.close())
	}
	return e, nil
}

func (e *verbsEndpoint) build(s Setup) error {
	buffer, err := e.agent.NewBuffer(s.Size)
	if e.keep(buffer, err) != nil {
		return err
	}
	if err := buffer.Write(Pattern(0, s.Size)); err != nil {
		return err
	}
	if e.pd, err = e.agent.NewPD(); e.keep(e.pd, err) != nil {
		return err
	}
	if e.mr, err = e.pd.Register(buffer.Memory, verbs.LocalWrite|e.rights(allAccess)); e.keep(e.mr, err) != nil {
		return err
	}
	if e.cq, err = e.agent.NewCQ(2 * queueDepth); e.keep(e.cq, err) != nil {
		return err
	}
	e.qp, err = e.pd.NewQP(verbs.QPConfig{Transport: s.Transport, SendCQ: e.cq, SendDepth: queueDepth, RecvDepth: queueDepth, SGEs: 1})
	if e.keep(e.qp, err) != nil {
		if s.Transport != bth.RC { // drivers differ in how they say that they lack a transport
			return unsupportedError(fmt.Sprintf("%v, which the device refuses: %v", s.Transport, err))
		}
		return err
	}
	a := verbs.Attributes{
		Access: e.rights(s.Access), QKey: qkey, Path: verbs.Path{Local: e.addr, Remote: e.peer.addr},
		MTU: s.MTU, RemoteQPN: e.peer.qpn, ReceivePSN: e.peer.psn, SendPSN: e.peer.targetPSN,
		RNRTimer: s.RNRTimer, Timeout: s.AckTimeout, Retry: int(s.Retries), RNRRetry: int(s.RNRRetries),
		MaxRdAtomic: int(s.Depth), MaxDestRdAtomic: int(s.Depth),
	}
	if s.Transport == bth.UC {
		a.Access &= verbs.RemoteWrite
	}
	if s.Transport == bth.UD {
		if e.ah, err = e.pd.NewAH(a.Path); e.keep(e.ah, err) != nil {
			return err
		}
	}
	if s.Unready {
		return e.qp.Init(a)
	}
	return e.qp.Connect(a)
}

func (e *verbsEndpoint) close() (err error) {
	for _, object := range slices.Backward(e.objects) {
		err = errors.Join(err, object.Destroy())
	}
	return err
}

func (e *verbsEndpoint) qpn() bth.QPN            { return e.qp.QPN }
func (e *verbsEndpoint) region() Region          { return Region{e.mr.Addr, e.mr.RKey, e.mr.Length} }
func (e *verbsEndpoint) memory() ([]byte, error) { return e.mr.Read() }

func (e *verbsEndpoint) register(r Registration) (Region, error) {
	pd, part := e.pd, e.mr.Slice(r.Offset, r.Length)
	if r.Window {
		return e.bind(part, r.Access)
	}
	if r.OtherDomain {
		var err error
		if pd, err = e.agent.NewPD(); e.keep(pd, err) != nil {
			return Region{}, err
		}
	}
	mr, err := pd.Register(part, verbs.LocalWrite|e.rights(r.Access))
	if e.keep(mr, err) != nil {
		return Region{}, err
	}
	e.extra[mr.RKey] = mr
	return Region{mr.Addr, mr.RKey, mr.Length}, nil
}

func (e *verbsEndpoint) bind(part verbs.Memory, access Access) (Region, error) {
	if !e.agent.Device.WindowsType2 {
		return Region{}, unsupportedError("memory windows of type 2")
	}
	mr, err := e.pd.Register(e.mr.Memory, verbs.LocalWrite|verbs.BindWindow)
	if e.keep(mr, err) != nil {
		return Region{}, err
	}
	window, err := e.pd.NewWindow(2)
	if e.keep(window, err) != nil {
		return Region{}, err
	}
	key, err := e.qp.Bind(0, window, mr, part, e.rights(access))
	if err != nil {
		return Region{}, err
	}
	ctx, cancel := context.WithTimeout(e.ctx, time.Minute)
	defer cancel()
	c, err := e.cq.Wait(ctx)
	if err == nil {
		err = bound(Completion{ID: int(c.ID), Status: Status(c.Status)})
	}
	return Region{part.Addr, key, part.Length}, err
}

func (e *verbsEndpoint) deregister(key bth.RKey) error {
	mr, ok := e.extra[key]
	if !ok {
		return errNoRegion
	}
	delete(e.extra, key)
	e.objects = slices.DeleteFunc(e.objects, func(object destroyer) bool { return object == destroyer(mr) })
	return mr.Destroy()
}

// sgl has no entry for no bytes, since to some devices length 0 means 2 GiB.
func (e *verbsEndpoint) sgl(offset, length int) []verbs.SGE {
	if length == 0 {
		return nil
	}
	return []verbs.SGE{e.mr.SGE(offset, length)}
}

func (e *verbsEndpoint) postRecv(id, offset, length int) error {
	return e.qp.Receive(uint64(id), e.sgl(offset, length)...)
}

var verbsOps = map[bth.Opcode]verbs.Op{
	bth.RCSendOnly: verbs.Send, bth.RCSendOnlyImm: verbs.SendImm, bth.RCSendOnlyInvalidate: verbs.SendInvalidate,
	bth.RCWriteOnly: verbs.Write, bth.RCWriteOnlyImm: verbs.WriteImm, bth.RCReadRequest: verbs.Read,
	bth.RCCompareSwap: verbs.CompareSwap, bth.RCFetchAdd: verbs.FetchAdd,
}

func (e *verbsEndpoint) postSend(id int, w Work) error {
	op, ok := verbsOps[w.opcode()]
	if !ok {
		return unsupportedError(fmt.Sprintf("a way to post %v", w.Op))
	}
	return e.qp.Post(verbs.Work{
		ID: uint64(id), Op: op, SGL: e.sgl(w.Offset, w.Length), Imm: w.Imm, Invalidate: w.Invalidate,
		Flags:      sendFlags(w, verbs.Solicited, verbs.Fence, verbs.Unsignalled),
		RemoteAddr: w.Remote.Addr, RKey: w.Remote.RKey, Compare: w.Compare, Swap: w.SwapAdd, Add: w.SwapAdd,
		AH: e.ah, RemoteQPN: e.peer.qpn, QKey: qkey,
	})
}

func (e *verbsEndpoint) poll() (Completion, bool, error) {
	c, ok, err := e.cq.PollExact()
	result := Completion{ID: int(c.ID), Status: Status(c.Status)}
	if c.Status == verbs.Success && c.Done >= verbs.DoneReceive {
		result.Length, result.Imm, result.Invalidated = c.Length, c.Imm, c.Invalidated
		if e.qp.Transport == bth.UD {
			result.SrcQP = c.SourceQPN
		}
	}
	return result, ok, err
}

// verbsCM is a program on the agent's RDMA-CM.
type verbsCM struct{ verbs.CM }

// startCM makes a program and takes its first step.
func (d verbsDriver) startCM(step func(verbs.CM) error) (cmProgram, error) {
	if !d.withCM {
		return nil, unsupportedError("an agent built with -DCM -lrdmacm, on a machine with RDMA-CM")
	}
	cm, err := d.agent.NewCM()
	if err != nil {
		return nil, err
	}
	if err := step(cm); err != nil {
		return nil, errors.Join(err, cm.Destroy())
	}
	return verbsCM{cm}, nil
}

func (d verbsDriver) listen(_ context.Context, port uint16) (cmProgram, error) {
	return d.startCM(func(cm verbs.CM) error { return cm.Listen(netip.AddrPortFrom(d.addr, port)) })
}

func (d verbsDriver) dial(ctx context.Context, to netip.AddrPort, private []byte) (cmProgram, error) {
	return d.startCM(func(cm verbs.CM) error { return cm.Connect(ctx, d.addr, to, private) })
}

func (c verbsCM) accept(private []byte) error { return c.Accept(private) }
func (c verbsCM) reject(private []byte) error { return c.Reject(private) }
func (c verbsCM) send() error                 { return c.Send() }
func (c verbsCM) disconnect() error           { return c.Disconnect() }
func (c verbsCM) close() error                { return c.Destroy() }

func (c verbsCM) poll() (cmEvent, bool, error) {
	e, ok, err := c.Poll()
	event := cmEvent{kind: cmFailed, private: e.Private}
	switch e.Type {
	case verbs.CMRequest:
		event.kind = cmRequested
	case verbs.CMEstablished:
		event.kind = cmEstablished
	case verbs.CMRejected:
		event.kind, event.reason = cmRejected, mad.Reason(e.Status)
	case verbs.CMDisconnected:
		event.kind = cmDisconnected
	case verbs.CMTimeWaitExit:
		ok = false
	}
	return event, ok, err
}
