package rocetest_test

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/roce"
	"github.com/goroce/goroce/roce/rocetest"
)

func TestPairSuffersItsFaults(t *testing.T) {
	for _, loss := range []float64{0, 0.2} {
		synctest.Test(t, func(t *testing.T) {
			client, server := rocetest.Pair(t, rocetest.Faults{Loss: loss})
			const messages = 200
			for range messages {
				require.NoError(t, client.Send(t.Context(), nil))
				_, err := server.Receive(t.Context(), nil)
				require.NoError(t, err)
			}
			assert.Equal(t, loss > 0, client.QP().Counters()["sent_pkts"] > messages)
		})
	}
}

func TestNetworkCanBeCut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := rocetest.NewNetwork(t)
		client, server := network.Pair()
		network.Partition(client.LocalAddr().Addr(), server.LocalAddr().Addr())
		assert.ErrorIs(t, client.Send(t.Context(), nil), roce.RetryExceeded)
	})
}
