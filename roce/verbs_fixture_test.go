package roce_test

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/bth"
	"github.com/goroce/goroce/roce"
	"github.com/goroce/goroce/transport"
)

const allAccess = roce.RemoteWrite | roce.RemoteRead | roce.RemoteAtomic | roce.RemoteFlush | roce.WindowBind

// A host is a device with one of each verbs object.
type host struct {
	t    testing.TB
	ctx  context.Context
	addr netip.Addr
	dev  *roce.Device
	pd   *roce.PD
	cq   *roce.CQ
	qp   *roce.QP
	room [1]roce.Completion
}

type setup struct {
	fabric  transport.FabricConfig
	device  roce.Config
	qp      roce.QPConfig
	connect roce.ConnectOptions
}

func newHost(t testing.TB, addr netip.Addr, link transport.Link, s setup) *host {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	h := &host{t: t, ctx: ctx, addr: addr}
	s.device.Link = link
	h.dev = checked(roce.Open(s.device))(t)
	t.Cleanup(func() { require.NoError(t, h.dev.Close()) })
	h.pd = checked(h.dev.AllocPD())(t)
	h.cq = checked(h.dev.CreateCQ(1024))(t)
	s.qp.SendCQ = h.cq
	h.qp = checked(h.pd.CreateQP(s.qp))(t)
	return h
}

func checked[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		if err != nil {
			t.Helper()
			t.Fatal(err)
		}
		return value
	}
}

// twoHosts returns hosts on a fabric, connected unless they use UD.
func twoHosts(t testing.TB, s setup) (a, b *host) {
	s.fabric.RealTime = true
	fabric := transport.NewFabric(s.fabric)
	var hosts [2]*host
	for i := range hosts {
		addr := netip.AddrFrom4([4]byte{198, 51, 100, byte(i + 1)})
		hosts[i] = newHost(t, addr, checked(fabric.Attach(addr))(t), s)
	}
	if s.qp.Transport != bth.UD {
		join(hosts[0], hosts[0].qp, hosts[1], hosts[1].qp, s.connect)
	}
	return hosts[0], hosts[1]
}

func join(a *host, qa *roce.QP, b *host, qb *roce.QP, options roce.ConnectOptions) {
	endpoint := func(h *host, q *roce.QP) roce.Endpoint {
		e := roce.Endpoint{Addr: h.addr, QPN: q.QPN(), PSN: q.PSN()}
		if options.PSN != nil {
			e.PSN = *options.PSN
		}
		return e
	}
	require.NoError(a.t, qa.Connect(endpoint(b, qb), options))
	require.NoError(a.t, qb.Connect(endpoint(a, qa), options))
}

func (h *host) register(data []byte) *roce.MR { return checked(h.pd.Register(data, allAccess))(h.t) }

func (h *host) post(wrs ...roce.SendWR) { checked(h.qp.PostSend(wrs...))(h.t) }

func (h *host) receive(into []byte) {
	checked(h.qp.PostRecv(roce.RecvWR{Local: roce.SGE{Data: into}}))(h.t)
}

func (h *host) next() roce.Completion {
	checked(h.cq.Wait(h.ctx, h.room[:]))(h.t)
	return h.room[0]
}

func (h *host) succeeds() roce.Completion {
	c := h.next()
	if c.Status != roce.Success {
		h.t.Helper()
		h.t.Fatalf("%v: %v; the queue pair says: %v", c.Op, c.Err(), h.qp.Err())
	}
	return c
}

func (h *host) do(wr roce.SendWR) roce.Completion {
	h.post(wr)
	return h.succeeds()
}

func (h *host) fails(wr roce.SendWR, want roce.Status) {
	h.t.Helper()
	h.post(wr)
	require.ErrorIs(h.t, h.next().Err(), want)
}

func (h *host) event() roce.Event { return checked(h.dev.NextEvent(h.ctx))(h.t) }

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n), byte(n >> 8)}).Read(b)
	return b
}

func sge(b []byte) roce.SGE { return roce.SGE{Data: b} }
