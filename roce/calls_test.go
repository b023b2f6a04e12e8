package roce_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/roce"
	"github.com/goroce/goroce/roce/rocetest"
)

func expose(t *testing.T, c *roce.Conn, data []byte) *roce.MR {
	return checked(c.PD().Register(data, roce.RemoteRead|roce.RemoteWrite|roce.RemoteAtomic))(t)
}

func TestCallsFromManyGoroutinesUnderFaults(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// More callers than the send queue has places.
		const callers, size = 200, 5000
		ctx := t.Context()
		client, server := rocetest.Pair(t, rocetest.Faults{Loss: 0.02, Duplicate: 0.02, Reorder: 0.02, Corrupt: 0.01})
		memory, counter := expose(t, server, make([]byte, callers*size)).Remote(), expose(t, server, make([]byte, 8)).Remote()
		var tickets, heard sync.Map
		var all sync.WaitGroup
		for i := range uint64(callers) {
			all.Go(func() {
				mine, data, back := memory.Slice(i*size, size), bytes.Repeat([]byte{byte(i)}, size), make([]byte, size)
				assert.NoError(t, client.Write(ctx, mine, data))
				assert.NoError(t, client.Read(ctx, mine, back))
				assert.Equal(t, data, back)
				ticket, err := client.FetchAdd(ctx, counter, 1)
				assert.NoError(t, err)
				_, taken := tickets.Swap(ticket, true)
				assert.False(t, taken)
				assert.NoError(t, client.Send(ctx, binary.BigEndian.AppendUint64(nil, i)))
			})
			all.Go(func() {
				var message [8]byte
				_, err := server.Receive(ctx, message[:])
				assert.NoError(t, err)
				_, twice := heard.Swap(message, true)
				assert.False(t, twice)
			})
		}
		all.Wait()
		assert.EqualValues(t, callers, checked(client.CompareSwap(ctx, counter, callers, 7))(t))
		assert.EqualValues(t, 7, checked(client.CompareSwap(ctx, counter, callers, 8))(t))
	})
}

func TestCancelledCallsLetGoOfTheirBuffers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMeeting(t, roce.ConnConfig{})
		client, server := m.connect(roce.ConnConfig{})
		want := noise(50_000)
		region := expose(t, server, make([]byte, len(want)))
		// Half a round trip is long enough for the cancellation to fall within.
		m.SetImpairment(rocetest.Faults{Delay: 10 * time.Millisecond, Loss: 0.1})
		cancelled := func(buf []byte, call func(context.Context, []byte) error) []byte {
			ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
			defer cancel()
			start := time.Now()
			require.ErrorIs(t, call(ctx, buf), context.DeadlineExceeded)
			assert.Equal(t, time.Millisecond, time.Since(start))
			clear(buf)
			return buf
		}
		unused := cancelled(make([]byte, len(want)), func(ctx context.Context, b []byte) error {
			_, err := server.Receive(ctx, b)
			return err
		})
		cancelled(bytes.Clone(want), func(ctx context.Context, b []byte) error { return client.Write(ctx, region.Remote(), b) })
		unread := cancelled(make([]byte, len(want)), func(ctx context.Context, b []byte) error { return client.Read(ctx, region.Remote(), b) })
		cancelled(bytes.Clone(want), client.Send)

		got := make([]byte, len(want))
		require.NoError(t, client.Read(t.Context(), region.Remote(), got))
		assert.Equal(t, want, got)
		clear(got)
		checked(server.Receive(t.Context(), got))(t)
		assert.Equal(t, want, got)
		assert.Equal(t, make([]byte, 2*len(want)), append(unused, unread...))
	})
}

func TestMistakesThatSpareTheConnection(t *testing.T) {
	ctx := t.Context()
	client, server := rocetest.Pair(t)
	remote := expose(t, server, make([]byte, 16)).Remote()
	assert.ErrorIs(t, client.Write(ctx, remote, make([]byte, 17)), roce.ErrInvalid)
	_, err := client.FetchAdd(ctx, remote.Slice(4, 8), 1)
	assert.ErrorIs(t, err, roce.ErrInvalid)

	require.NoError(t, client.Send(ctx, []byte("hello")))
	_, err = server.Receive(ctx, make([]byte, 4))
	assert.ErrorIs(t, err, io.ErrShortBuffer)
	assert.Equal(t, 5, checked(server.Receive(ctx, make([]byte, 5)))(t))
}

func TestFailuresEndBothSidesWithTheirCause(t *testing.T) {
	ctx := t.Context()
	client, server := rocetest.Pair(t)
	assert.ErrorIs(t, client.Write(ctx, roce.RemoteBuffer{Length: 1}, []byte{1}), roce.RemoteAccessError)
	<-server.Done()
	assert.ErrorIs(t, server.Err(), roce.LocalAccessError)
	assert.ErrorIs(t, client.Send(ctx, nil), roce.RemoteAccessError)

	client, server = rocetest.Pair(t)
	assert.ErrorIs(t, client.Send(ctx, make([]byte, 64<<10+1)), roce.RemoteInvalidRequest)
	for range 20 {
		_, err := server.Receive(ctx, nil)
		assert.ErrorContains(t, err, "longer than the receive buffer of 65536 bytes")
	}

	synctest.Test(t, func(t *testing.T) {
		client, _ := rocetest.Pair(t, rocetest.Faults{Loss: 1})
		assert.ErrorIs(t, client.Send(t.Context(), nil), roce.RetryExceeded)
	})
}

func TestCloseEndsCallsInProgress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, _ := rocetest.Pair(t, rocetest.Faults{Loss: 1})
		received := later(func() (int, error) { return client.Receive(t.Context(), nil) })
		sent := later(func() (int, error) { return 0, client.Send(t.Context(), nil) })
		synctest.Wait()
		client.Close()
		for _, result := range []func() (int, error){received, sent} {
			_, err := result()
			assert.ErrorIs(t, err, roce.ErrClosed)
		}
	})
}
