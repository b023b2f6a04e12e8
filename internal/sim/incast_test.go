package sim

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/goroce/goroce/internal/testenv"
	"github.com/goroce/goroce/qp"
	"github.com/goroce/goroce/transport"
)

type incastResult struct {
	Utilisation, Jain float64
	Drops, EarlyDrops uint64
	MeanQueueKiB      int
}

// incast has eight hosts WRITE to one through a switch set as in the DCQCN
// paper, and measures from the time that they should have settled.
func incast(t *testing.T, config qp.Config) (r incastResult) {
	const (
		rate, senders   = 40e9, 8
		settle, measure = 50 * time.Millisecond, 50 * time.Millisecond
		// payloadShare is 1 KiB over its length on the wire.
		payloadShare = 1024.0 / (1024 + 82)
	)
	var queued, packets int
	n := NewNetwork(transport.FabricConfig{
		Seed: *firstSeed, Rate: rate, Delay: 2 * time.Microsecond, Buffer: 1 << 20, MarkMin: 5000, MarkMax: 200_000, MarkChance: 0.01,
		Hook: func(p *transport.Transit) {
			if p.At >= settle && len(p.Data) > 1024 {
				queued, packets = queued+p.Queued/1024, packets+1
			}
		},
	})
	addHosts(t, n, senders+1)
	var streams []*stream
	for _, h := range n.Hosts[1:] {
		streams = append(streams, newStream(t, h, n.Hosts[0], qp.OpWrite, config))
	}
	run := func(until time.Duration) (messages [senders]float64) {
		for i, s := range streams {
			messages[i] = -float64(s.completed)
		}
		for more := true; more; more = n.Step(until) {
			for _, s := range streams {
				s.refill(t)
			}
		}
		for i, s := range streams {
			messages[i] += float64(s.completed)
		}
		return messages
	}
	run(settle)
	r.EarlyDrops = n.Counters()["drop_switch_buffer"]
	var sum, squares float64
	for _, m := range run(settle + measure) {
		sum, squares = sum+m, squares+m*m
	}
	r.Utilisation = sum * streamMessage * 8 / measure.Seconds() / (rate * payloadShare)
	r.Jain, r.MeanQueueKiB = sum*sum/(senders*squares), queued/packets
	r.Drops = n.Counters()["drop_switch_buffer"] - r.EarlyDrops
	return r
}

func TestIncast(t *testing.T) {
	testenv.NeedTime(t)
	with, without := incast(t, qp.Config{DCQCN: &qp.DCQCN{}}), incast(t, qp.Config{})
	t.Logf("with DCQCN: %+v", with)
	t.Logf("without:    %+v", without)
	assert.GreaterOrEqual(t, with.Utilisation, 0.90)
	assert.GreaterOrEqual(t, with.Jain, 0.95)
	assert.Zero(t, with.Drops)
	assert.NotZero(t, without.Drops, "the load must be one that needs congestion control")
}
