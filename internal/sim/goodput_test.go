package sim

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/internal/testenv"
	"github.com/goroce/goroce/qp"
	"github.com/goroce/goroce/transport"
)

// goodput returns the Gbit/s of payload with which one stream moves 32 MiB
// over a 10 Gbit/s path that has a round trip of 20 µs.
func goodput(t *testing.T, op qp.Op, textbook bool, loss float64) float64 {
	const messages = 512
	n := NewNetwork(transport.FabricConfig{Seed: 1, Rate: 10e9, Delay: 10 * time.Microsecond, Impairment: transport.Impairment{Loss: loss}})
	addHosts(t, n, 2)
	s := newStream(t, n.Hosts[0], n.Hosts[1], op, qp.Config{Textbook: textbook})
	for s.completed < messages {
		s.refill(t)
		if !n.Step(transport.Never) {
			t.Fatal("the stream has stalled")
		}
	}
	return float64(s.completed) * streamMessage * 8 / float64(n.Now())
}

// The table in the manual is the expected result, so it cannot go stale.
func TestGoodputUnderLoss(t *testing.T) {
	testenv.NeedTime(t)
	manual, err := os.ReadFile("../../docs/reliability.md")
	require.NoError(t, err)
	_, table, _ := strings.Cut(string(manual), "| Loss each way |")
	for _, percent := range []float64{0, 0.1, 1, 2, 5} {
		label := fmt.Sprintf("| %g%% |", percent)
		row, figures := label, []float64{}
		for _, op := range []qp.Op{qp.OpWrite, qp.OpRead} {
			adaptive, textbook := goodput(t, op, false, percent/100), goodput(t, op, true, percent/100)
			assert.GreaterOrEqual(t, adaptive, 0.95*textbook)
			row, figures = row+fmt.Sprintf(" %.3g | %.3g |", adaptive, textbook), append(figures, adaptive, textbook)
		}
		t.Log(row)
		_, documented, _ := strings.Cut(table, "\n"+label)
		for _, figure := range figures {
			var cell string
			cell, documented, _ = strings.Cut(documented, "|")
			want, _ := strconv.ParseFloat(strings.TrimSpace(cell), 64)
			if !assert.InDelta(t, want, figure, 0.15*want, "docs/reliability.md should have the row %s", row) {
				break
			}
		}
	}
}
