package main

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/roce"
	"github.com/goroce/goroce/roce/rocetest"
)

func TestStore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx := t.Context()
		network := rocetest.NewNetwork(t, rocetest.Faults{Loss: 0.05})
		far, addr := network.Device()
		s, err := listen(ctx, far, addr.String()+":7471")
		require.NoError(t, err)
		go func() { assert.NoError(t, s.serve(ctx)) }()
		connect := func() *client {
			near, _ := network.Device()
			conn, err := near.Dial(ctx, s.listener.Addr().String(), roce.ConnConfig{})
			require.NoError(t, err)
			c, err := newClient(conn)
			require.NoError(t, err)
			return c
		}
		writer, reader := connect(), connect()

		// One key more than a bucket holds.
		var keys []string
		for i := 0; len(keys) <= bucketSlots; i++ {
			if key := fmt.Sprint("key", i); bucketOffset(key) == bucketOffset("key0") {
				keys = append(keys, key)
			}
		}
		for _, key := range keys[1:] {
			require.NoError(t, writer.put(ctx, key, "old"))
			require.NoError(t, writer.put(ctx, key, "value of "+key))
		}
		assert.ErrorIs(t, writer.put(ctx, keys[0], ""), errFull)
		assert.Error(t, writer.put(ctx, "long", strings.Repeat("x", slotLen)))

		for _, key := range keys[1:] {
			value, err := reader.get(ctx, key)
			require.NoError(t, err)
			assert.Equal(t, "value of "+key, value)
		}
		_, err = reader.get(ctx, keys[0])
		assert.ErrorIs(t, err, errNotFound)
		assert.Zero(t, reader.conn.QP().Counters()["rdma_sends"], "a reader sends no message")
		assert.NotZero(t, writer.conn.QP().Counters()["rdma_sends"])

		s.table.Do(func(table []byte) { table[bucketOffset(keys[1])+slotHeader+len(keys[1])]++ })
		_, err = reader.get(ctx, keys[1])
		assert.ErrorContains(t, err, "damaged")
	})
}

func TestUsage(t *testing.T) {
	for _, args := range [][]string{nil, {"get"}, {"fetch", "a", "b"}} {
		assert.ErrorContains(t, run(context.Background(), args, nil), "usage")
	}
}

func FuzzDecode(f *testing.F) {
	slot, _ := encode("key", "value")
	f.Add(slot)
	f.Fuzz(func(t *testing.T, b []byte) {
		slot := make([]byte, slotLen)
		copy(slot, b)
		if key, value, whole := decode(slot); whole {
			require.Equal(t, key+value, string(slot[slotHeader:][:len(key)+len(value)]))
		}
	})
}
