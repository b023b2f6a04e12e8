package roce_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/roce"
)

func (m *meeting) ownQP() *roce.QP {
	return checked(checked(m.near.AllocPD())(m.t).CreateQP(roce.QPConfig{SendCQ: checked(m.near.CreateCQ(8))(m.t)}))(m.t)
}

func TestConnectionEndsWithItsQueuePair(t *testing.T) {
	for name, end := range map[string]func(*roce.Conn) error{
		"closed":        func(c *roce.Conn) error { return c.QP().Close() },
		"domain closed": func(c *roce.Conn) error { return c.PD().Close() },
		"reset":         func(c *roce.Conn) error { return c.QP().Reset() },
	} {
		synctest.Test(t, func(t *testing.T) {
			m := newMeeting(t, roce.ConnConfig{})
			client, server := m.connect(roce.ConnConfig{QP: m.ownQP()})
			require.NoError(t, end(client))
			time.Sleep(time.Second)
			assert.ErrorIs(t, client.Err(), roce.ErrClosed, name)
			assert.ErrorIs(t, server.Err(), roce.ErrDisconnected, name)
		})
	}
}

func TestOldConnectionLeavesAReusedQueuePairAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMeeting(t, roce.ConnConfig{})
		q := m.ownQP()
		old, _ := m.connect(roce.ConnConfig{QP: q})
		require.NoError(t, q.Reset())
		require.NoError(t, q.Connect(roce.Endpoint{Addr: m.farAddr, QPN: 2}, roce.ConnectOptions{}))
		old.Close()
		time.Sleep(time.Second)
		assert.Equal(t, roce.StateRTS, q.State())
	})
}

// Any stranger can fall silent, so that must not stop the device to total the
// counters of every queue pair. Building the totals would allocate.
func TestSilentPeerCostsNoCensus(t *testing.T) {
	m := newMeeting(t, roce.ConnConfig{})
	assert.Zero(t, testing.AllocsPerRun(100, func() { _ = m.far.Diagnose(roce.ErrNoAnswer) }))
}

func TestClosedSharedQueueRefusesALimit(t *testing.T) {
	a, _ := twoHosts(t, setup{})
	srq := checked(a.pd.CreateSRQ(0))(t)
	require.NoError(t, srq.Close())
	assert.ErrorIs(t, srq.SetLimit(1), roce.ErrClosed)
}
