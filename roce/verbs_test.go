package roce_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/bth"
	"github.com/goroce/goroce/roce"
	"github.com/goroce/goroce/transport"
)

func TestTransfersAtEverySizeAndMTU(t *testing.T) {
	bad := transport.Impairment{Loss: 0.05, Duplicate: 0.05, Reorder: 0.05, Corrupt: 0.02}
	for mtu := bth.MTU256; mtu <= bth.MTU4096; mtu *= 2 {
		for name, s := range map[string]setup{
			"clean":    {},
			"bad":      {fabric: transport.FabricConfig{Impairment: bad}},
			"textbook": {fabric: transport.FabricConfig{Impairment: transport.Impairment{Loss: 0.02}}, device: roce.Config{Textbook: true}},
		} {
			t.Run(fmt.Sprint(name, mtu), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					s.connect = roce.ConnectOptions{MTU: mtu, PSN: new(bth.MaxPSN - 20)}
					a, b := twoHosts(t, s)
					for _, size := range []int{0, 1, 2, 3, 4, 5, int(mtu) - 1, int(mtu), int(mtu) + 1, 2 * int(mtu), 300*int(mtu) + 7} {
						transferThreeWays(a, b, noise(size))
					}
				})
			})
		}
	}
}

func transferThreeWays(a, b *host, data []byte) {
	t, size := a.t, len(data)
	got := make([]byte, size)
	b.receive(got)
	a.do(roce.SendWR{Op: roce.OpSendImm, Imm: 7, Local: sge(data[:size/3]), More: []roce.SGE{{}, sge(data[size/3:])}})
	require.Equal(t, roce.Completion{QPN: b.qp.QPN(), Op: roce.OpRecv, Length: size, HasImm: true, Imm: 7}, b.succeeds())
	require.True(t, bytes.Equal(data, got), "SEND of %d", size)

	mr := b.register(make([]byte, size))
	b.receive(nil)
	a.do(roce.SendWR{Op: roce.OpWriteImm, Imm: 8, Local: sge(data), Remote: mr.Remote()})
	require.Equal(t, roce.Completion{QPN: b.qp.QPN(), Op: roce.OpRecvWriteImm, Length: size, HasImm: true, Imm: 8}, b.succeeds())
	require.True(t, bytes.Equal(data, mr.Bytes()), "WRITE of %d", size)

	clear(got)
	a.do(roce.SendWR{Op: roce.OpRead, Local: sge(got[:size/2]), More: []roce.SGE{sge(got[size/2:])}, Remote: mr.Remote()})
	require.True(t, bytes.Equal(data, got), "READ of %d", size)
}

func TestAtomicsAreAtomicTowardsLocalCode(t *testing.T) {
	a, b := twoHosts(t, setup{})
	var word atomic.Uint64
	remote := b.register(unsafe.Slice((*byte)(unsafe.Pointer(&word)), 8)).Remote()
	old := make([]byte, 8)
	const each = 2000
	var local sync.WaitGroup
	local.Go(func() {
		for range each * 100 {
			word.Add(1)
		}
	})
	for range each {
		a.do(roce.SendWR{Op: roce.OpFetchAdd, SwapAdd: 100, Local: sge(old), Remote: remote})
	}
	local.Wait()
	require.EqualValues(t, 200*each, word.Load())

	a.do(roce.SendWR{Op: roce.OpCompareSwap, Compare: 1, SwapAdd: 5, Local: sge(old), Remote: remote})
	require.EqualValues(t, 200*each, word.Load())
	a.do(roce.SendWR{Op: roce.OpCompareSwap, Compare: 200 * each, SwapAdd: 5, Local: sge(old), Remote: remote})
	require.EqualValues(t, 200*each, binary.NativeEndian.Uint64(old))
	require.EqualValues(t, 5, word.Load())
	a.do(roce.SendWR{Op: roce.OpAtomicWrite, Local: sge(binary.NativeEndian.AppendUint64(nil, 99)), Remote: remote})
	require.EqualValues(t, 99, word.Load())
}

func TestFlush(t *testing.T) {
	a, b := twoHosts(t, setup{})
	persisted := make(chan int, 2)
	mr := checked(b.pd.RegisterWith(make([]byte, 100), allAccess, roce.MROptions{Persist: func(data []byte) error {
		if len(data) == 1 {
			return errors.New("the disk is full")
		}
		persisted <- len(data)
		return nil
	}}))(t)
	flush := roce.SendWR{Op: roce.OpFlush, Flush: bth.FETH{Persistent: true}, Remote: mr.Remote().Slice(10, 20)}
	a.do(flush)
	require.Equal(t, 20, <-persisted)
	a.do(roce.SendWR{Op: roce.OpFlush, Flush: bth.FETH{Persistent: true, WholeRegion: true}, Remote: flush.Remote})
	require.Equal(t, 100, <-persisted)
	flush.Remote.Length = 1
	a.fails(flush, roce.RemoteOperationError)
	require.ErrorContains(t, b.qp.Err(), "the disk is full")
}

func TestAccessErrorsFailBothEndsAndFlush(t *testing.T) {
	for name, target := range map[string]func(b *host, memory []byte) roce.RemoteBuffer{
		"past the end": func(b *host, m []byte) roce.RemoteBuffer { return b.register(m[:2999]).Remote() },
		"before the start": func(b *host, m []byte) roce.RemoteBuffer {
			r := b.register(m[1:]).Remote()
			r.Addr--
			return r
		},
		"no right": func(b *host, m []byte) roce.RemoteBuffer {
			return checked(b.pd.Register(m, roce.RemoteRead))(b.t).Remote()
		},
		"other domain": func(b *host, m []byte) roce.RemoteBuffer {
			return checked(checked(b.dev.AllocPD())(b.t).Register(m, allAccess))(b.t).Remote()
		},
		"closed": func(b *host, m []byte) roce.RemoteBuffer {
			mr := b.register(m)
			defer mr.Close()
			return mr.Remote()
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := twoHosts(t, setup{})
			memory := make([]byte, 4000)
			b.receive(nil)
			a.post(roce.SendWR{ID: 1, Op: roce.OpWrite, Flags: roce.Unsignalled, Local: sge(noise(3000)), Remote: target(b, memory)},
				roce.SendWR{ID: 2, Op: roce.OpSend})
			assert.Equal(t, roce.Completion{ID: 1, QPN: a.qp.QPN(), Op: roce.OpWrite, Status: roce.RemoteAccessError}, a.next())
			assert.Equal(t, roce.Completion{ID: 2, QPN: a.qp.QPN(), Op: roce.OpSend, Status: roce.Flushed}, a.next())
			assert.Equal(t, roce.Flushed, b.next().Status)
			assert.Equal(t, roce.Event{Kind: roce.EventQPAccessError, QP: b.qp}, b.event())
			assert.Equal(t, make([]byte, 4000), memory)
			a.fails(roce.SendWR{}, roce.Flushed)
		})
	}
}

func TestDifferentPathMTUsAreNamed(t *testing.T) {
	a, b := twoHosts(t, setup{})
	require.NoError(t, b.qp.Reset())
	require.NoError(t, b.qp.Connect(roce.Endpoint{Addr: a.addr, QPN: a.qp.QPN(), PSN: a.qp.PSN()}, roce.ConnectOptions{MTU: 512}))
	b.receive(make([]byte, 4000))
	a.fails(roce.SendWR{Local: sge(noise(4000))}, roce.RemoteInvalidRequest)
	require.Regexp(t, "1024 bytes.*path MTU is 512", b.qp.Err())
}

func TestPathMTUMustFitTheInterface(t *testing.T) {
	a, b := twoHosts(t, setup{fabric: transport.FabricConfig{MTU: 1500}})
	require.NoError(t, a.qp.Reset())
	err := a.qp.Connect(roce.Endpoint{Addr: b.addr, QPN: b.qp.QPN()}, roce.ConnectOptions{MTU: 4096})
	require.ErrorIs(t, err, roce.ErrInvalid)
	require.Regexp(t, "interface MTU of 4160.*carries 1500.*use path MTU 1024", err)
}

func TestRetryLimits(t *testing.T) {
	limits := roce.Reliability{Timeout: 14, RetryCount: 3, RNRRetry: 2, MinRNRTimer: 20}
	t.Run("RNR", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			a, _ := twoHosts(t, setup{connect: roce.ConnectOptions{Reliability: &limits}})
			start := time.Now()
			a.fails(roce.SendWR{}, roce.RNRRetryExceeded)
			require.Equal(t, 2*limits.MinRNRTimer.Duration(), time.Since(start))
		})
	})
	for _, textbook := range []bool{false, true} {
		t.Run(fmt.Sprint("timeout, textbook ", textbook), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				a, b := twoHosts(t, setup{device: roce.Config{Textbook: textbook}, connect: roce.ConnectOptions{Reliability: &limits}})
				require.NoError(t, b.qp.Close())
				start := time.Now()
				a.fails(roce.SendWR{}, roce.RetryExceeded)
				require.Equal(t, 4*limits.Timeout.Duration(), time.Since(start), "early retransmission must spend no retry")
				require.Equal(t, textbook, a.qp.Counters()["early_retransmit"] == 0)
				require.Equal(t, a.qp.Counters()["sent_pkts"], b.dev.Counters()["drop_unknown_qp"])
			})
		})
	}
}

func TestWindows(t *testing.T) {
	bind := func(b *host, mw *roce.MW, mr *roce.MR, data []byte) roce.RemoteBuffer {
		remote := checked(b.qp.PostBind(roce.BindWR{Window: mw, Memory: roce.SGE{Data: data, MR: mr}, Access: roce.RemoteWrite}))(b.t)
		require.Equal(b.t, roce.OpBind, b.succeeds().Op)
		return remote
	}
	write := func(to roce.RemoteBuffer) roce.SendWR {
		return roce.SendWR{Op: roce.OpWrite, Local: sge([]byte("abcd")), Remote: to}
	}
	for name, withdraw := range map[string]struct {
		kind roce.WindowType
		act  func(a, b *host, mw *roce.MW, mr *roce.MR, lent roce.RemoteBuffer)
	}{
		"bound again":   {roce.WindowType1, func(_, b *host, mw *roce.MW, mr *roce.MR, _ roce.RemoteBuffer) { bind(b, mw, mr, mr.Bytes()) }},
		"region closed": {roce.WindowType1, func(_, _ *host, _ *roce.MW, mr *roce.MR, _ roce.RemoteBuffer) { mr.Close() }},
		"window closed": {roce.WindowType2, func(_, _ *host, mw *roce.MW, _ *roce.MR, _ roce.RemoteBuffer) { mw.Close() }},
		"invalidated locally": {roce.WindowType2, func(_, b *host, _ *roce.MW, _ *roce.MR, lent roce.RemoteBuffer) {
			b.do(roce.SendWR{Op: roce.OpLocalInvalidate, Remote: lent})
		}},
		"invalidated by the peer": {roce.WindowType2, func(a, b *host, _ *roce.MW, _ *roce.MR, lent roce.RemoteBuffer) {
			b.receive(nil)
			a.do(roce.SendWR{Op: roce.OpSendInvalidate, Remote: lent})
			require.Equal(a.t, roce.Completion{QPN: b.qp.QPN(), Op: roce.OpRecv, Invalidated: true, RKey: lent.Key}, b.succeeds())
		}},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := twoHosts(t, setup{})
			mr := checked(b.pd.Register([]byte("........"), roce.LocalWrite|roce.WindowBind))(t)
			mw := checked(b.pd.AllocMW(withdraw.kind))(t)
			lent := bind(b, mw, mr, mr.Bytes()[2:6])
			a.do(write(lent))
			mr.Do(func(data []byte) { assert.Equal(t, "..abcd..", string(data)) })
			withdraw.act(a, b, mw, mr, lent)
			a.fails(write(lent), roce.RemoteAccessError)
		})
	}
}

func TestSharedReceiveQueue(t *testing.T) {
	a, b := twoHosts(t, setup{})
	srq := checked(b.pd.CreateSRQ(3))(t)
	checked(srq.PostRecv(roce.RecvWR{ID: 0}, roce.RecvWR{ID: 1}, roce.RecvWR{ID: 2}))(t)
	require.NoError(t, srq.SetLimit(2))
	for id := range uint64(2) {
		a.qp = checked(a.pd.CreateQP(roce.QPConfig{SendCQ: a.cq}))(t)
		b.qp = checked(b.pd.CreateQP(roce.QPConfig{SendCQ: b.cq, SRQ: srq}))(t)
		join(a, a.qp, b, b.qp, roce.ConnectOptions{})
		a.do(roce.SendWR{})
		require.Equal(t, roce.Completion{ID: id, QPN: b.qp.QPN(), Op: roce.OpRecv}, b.next())
	}
	require.Equal(t, roce.Event{Kind: roce.EventSRQLimitReached, SRQ: srq}, b.event())
	require.NoError(t, b.qp.Fail())
	require.Equal(t, roce.Event{Kind: roce.EventLastWQEReached, QP: b.qp}, b.event())
	require.Zero(t, checked(b.cq.Poll(b.room[:]))(t), "the shared queue's last receive is not flushed")
}

func TestDatagrams(t *testing.T) {
	a, b := twoHosts(t, setup{qp: roce.QPConfig{Transport: bth.UD, QKey: 0x1111}})
	group := netip.MustParseAddr("239.1.2.3")
	require.NoError(t, b.qp.Attach(group))
	for addr, qpn := range map[netip.Addr]bth.QPN{b.addr: b.qp.QPN(), group: bth.MulticastQPN} {
		got := make([]byte, bth.GRHLen+2)
		b.receive(got)
		to := roce.Destination{AH: checked(a.dev.CreateAH(addr, roce.PathOptions{HopLimit: 9}))(t), QPN: qpn, QKey: 0x2222}
		a.do(roce.SendWR{To: to, Local: sge([]byte("no"))})
		to.QKey = 0x1111
		a.do(roce.SendWR{To: to, Local: sge([]byte("too long"))})
		a.do(roce.SendWR{To: to, Local: sge([]byte("hi"))})
		require.Equal(t, roce.Completion{QPN: b.qp.QPN(), Op: roce.OpRecv, Length: 42, SrcQP: a.qp.QPN(), SrcAddr: a.addr}, b.next())
		require.Equal(t, "hi", string(got[bth.GRHLen:]))
		require.Equal(t, append(a.addr.AsSlice(), addr.AsSlice()...), got[32:40])
		require.EqualValues(t, 9, got[28])
	}
	require.EqualValues(t, 2, b.qp.Counters()["drop_wrong_qkey"])
	require.EqualValues(t, 2, b.qp.Counters()["drop_receive_too_small"])
}

func TestUnreliableConnectionLosesOnlyTheBrokenMessage(t *testing.T) {
	a, b := twoHosts(t, setup{qp: roce.QPConfig{Transport: bth.UC}, fabric: transport.FabricConfig{Hook: dropNth(3)}})
	got := make([]byte, 3000)
	b.receive(got)
	a.do(roce.SendWR{Local: sge(noise(3000))})
	a.do(roce.SendWR{Local: sge(noise(2500))})
	require.Equal(t, noise(2500), got[:b.succeeds().Length])
}

func dropNth(n int) func(*transport.Transit) {
	return func(t *transport.Transit) {
		if n--; n == 0 {
			t.Fate = transport.Lost
		}
	}
}

func TestDrainHoldsBackLaterWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := twoHosts(t, setup{fabric: transport.FabricConfig{Delay: time.Millisecond}})
		a.post(roce.SendWR{ID: 1, Op: roce.OpWrite})
		require.NoError(t, a.qp.Drain(a.ctx))
		a.post(roce.SendWR{ID: 2, Op: roce.OpWrite})
		time.Sleep(time.Second)
		require.EqualValues(t, 1, b.qp.Counters()["rcvd_pkts"])
		require.Equal(t, roce.EventSendQueueDrained, a.event().Kind)
		require.NoError(t, a.qp.Start())
		require.EqualValues(t, 1, a.succeeds().ID)
		require.EqualValues(t, 2, a.succeeds().ID)
	})
}

func TestFenceAndInline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := twoHosts(t, setup{fabric: transport.FabricConfig{Delay: time.Millisecond, Hook: dropNth(2)}})
		mr := b.register([]byte("old"))
		got, data := make([]byte, 3), []byte("new")
		a.post(roce.SendWR{Op: roce.OpRead, Flags: roce.Unsignalled, Local: sge(got), Remote: mr.Remote()},
			roce.SendWR{Op: roce.OpWrite, Flags: roce.Fence | roce.Inline, Local: sge(data), Remote: mr.Remote()})
		clear(data)
		require.Equal(t, roce.OpWrite, a.succeeds().Op)
		require.Equal(t, "old", string(got))
		require.NoError(t, mr.WaitUntil(b.ctx, func(data []byte) bool { return string(data) == "new" }))
		require.EqualValues(t, 1, b.qp.Counters()["replayed_responses"])
	})
}
