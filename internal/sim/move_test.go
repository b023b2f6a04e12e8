package sim

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/bth"
	"github.com/goroce/goroce/qp"
	"github.com/goroce/goroce/transport"
)

// A queue pair moves to the queue on which its peer's packets arrive. What it
// sends there must not overtake what still waits in the queue that it left.
func TestMovingToAnotherQueueKeepsPacketsInOrder(t *testing.T) {
	moves := 0
	for seed := range uint64(8) {
		var psns []bth.PSN
		n := NewNetwork(transport.FabricConfig{Seed: seed, Queues: 2, Rate: 1e9, Hook: func(t *transport.Transit) {
			var p bth.Packet
			if p.Decode(t.Data) == nil && !p.Opcode.IsResponse() {
				psns = append(psns, p.PSN)
			}
		}})
		addHosts(t, n, 2)
		newStream(t, n.Hosts[0], n.Hosts[1], qp.OpWrite, qp.Config{}) // so that the next starts on the second queue
		s := newStream(t, n.Hosts[0], n.Hosts[1], qp.OpWrite, qp.Config{})
		s.refill(t)
		n.Run(time.Second)
		require.Equal(t, streamDepth, s.completed)
		assert.True(t, slices.IsSorted(psns), "seed %d", seed)
		if s.qp.Shard().Index() == 0 {
			moves++
		}
	}
	assert.NotZero(t, moves)
}
