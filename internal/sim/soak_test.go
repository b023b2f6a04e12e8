package sim

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/goroce/goroce/roce"
	"github.com/goroce/goroce/transport"
)

var soakTime = flag.Duration("soak", time.Second, "how long TestSoak runs")

// A soakEnd is one side of a connection, with all that goes with it.
type soakEnd struct {
	pd *roce.PD
	cq *roce.CQ
	qp *roce.QP
	mr *roce.MR
}

func (e *soakEnd) open(d *roce.Device, size int) (err error) {
	if e.pd, err = d.AllocPD(); err != nil {
		return err
	}
	if e.cq, err = d.CreateCQ(16); err != nil {
		return err
	}
	if e.mr, err = e.pd.Register(make([]byte, size), roce.RemoteWrite|roce.RemoteRead); err != nil {
		return err
	}
	e.qp, err = e.pd.CreateQP(roce.QPConfig{SendCQ: e.cq, SendDepth: 8, RecvDepth: 8})
	return err
}

func (e *soakEnd) await(ctx context.Context, count int) error {
	for c := make([]roce.Completion, 1); count > 0; count-- {
		if _, err := e.cq.Wait(ctx, c); err != nil {
			return err
		}
		if c[0].Err() != nil {
			return e.qp.Err()
		}
	}
	return nil
}

// soakConnection is the whole life of a connection: it checks some rounds of
// WRITE, READ and SEND, and is closed in the middle of one more.
func soakConnection(devices [2]*roce.Device, random *rand.Rand) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	size := 1 + random.IntN(40_000)
	var ends [2]soakEnd
	for i := range ends {
		if err := ends[i].open(devices[i], size); err != nil {
			return err
		}
		defer ends[i].cq.Close()
		defer ends[i].pd.Close()
	}
	for i, e := range ends {
		peer := ends[1-i].qp
		if err := e.qp.Connect(roce.Endpoint{Addr: devices[1-i].Link().Addrs[0], QPN: peer.QPN(), PSN: peer.PSN()}, roce.ConnectOptions{}); err != nil {
			return err
		}
	}
	a, b, received := ends[0], ends[1], make([]byte, size)
	for rounds := random.IntN(20); ; rounds-- {
		data := roce.SGE{Data: noise[random.IntN(len(noise)-size):][:size]}
		_, recvErr := b.qp.PostRecv(roce.RecvWR{Local: roce.SGE{Data: received}})
		_, sendErr := a.qp.PostSend(
			roce.SendWR{Op: roce.OpWrite, Local: data, Remote: b.mr.Remote()},
			roce.SendWR{Op: roce.OpRead, Local: roce.SGE{Data: a.mr.Bytes(), MR: a.mr}, Remote: b.mr.Remote()},
			roce.SendWR{Op: roce.OpSend, Local: data},
		)
		if err := errors.Join(recvErr, sendErr); err != nil || rounds == 0 {
			return err
		}
		if err := errors.Join(a.await(ctx, 3), b.await(ctx, 1)); err != nil {
			return err
		}
		if !bytes.Equal(data.Data, a.mr.Bytes()) || !bytes.Equal(data.Data, received) {
			return fmt.Errorf("%d bytes did not arrive intact", size)
		}
	}
}

// TestSoak churns connections through the public API on a bad network, from
// several goroutines and in real time, and watches the heap.
func TestSoak(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	fabric := transport.NewFabric(transport.FabricConfig{
		RealTime: true, Queues: 2, Backlog: 256,
		Impairment: transport.Impairment{Loss: .005, Duplicate: .005, Corrupt: .002, Reorder: .002},
	})
	var devices [2]*roce.Device
	for i := range devices {
		link, err := fabric.Attach(netip.AddrFrom4([4]byte{192, 0, 2, byte(i + 1)}))
		require.NoError(t, err)
		devices[i], err = roce.Open(roce.Config{Link: link, DCQCN: &roce.DCQCN{}})
		require.NoError(t, err)
		defer devices[i].Close()
	}

	const laps, workers = 10, 4
	var heap []int64
	var connections atomic.Int64
	for lap := range uint64(laps) {
		var running sync.WaitGroup
		end := time.Now().Add(*soakTime / laps)
		for worker := range uint64(workers) {
			running.Go(func() {
				random := rand.New(rand.NewPCG(lap, worker))
				for more := true; more; more = time.Now().Before(end) && !t.Failed() {
					assert.NoError(t, soakConnection([2]*roce.Device{devices[worker%2], devices[1-worker%2]}, random))
					connections.Add(1)
				}
			})
		}
		running.Wait()
		heap = append(heap, liveHeap()>>10)
	}
	t.Logf("%d connections, %d packets; live heap in KiB after each tenth: %v", connections.Load(), fabric.Counters()["forwarded"], heap)
	// The fabric's pool grows to its busiest moment, which the backlog bounds.
	const slackKiB = 1024
	assert.Less(t, heap[laps-1], slices.Max(heap[:laps/2])+slackKiB)
}
