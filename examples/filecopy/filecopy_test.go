package main

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/roce/rocetest"
)

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

// transfer returns the sender's error and the receiver's.
func transfer(t *testing.T, data []byte, to io.Writer) (sendErr, receiveErr error) {
	sender, receiver := rocetest.Pair(t, rocetest.Faults{Loss: 0.02, Corrupt: 0.01})
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer receiver.Close()
		_, receiveErr = receive(t.Context(), receiver, to, func() error { return nil })
	}()
	_, sendErr = send(t.Context(), sender, bytes.NewReader(data), func(int64) {})
	sender.Close()
	<-done
	return sendErr, receiveErr
}

func TestCopyOverABadNetwork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, size := range []int{0, 1, chunkLen, (buffers+1)*chunkLen + 3} {
			var got bytes.Buffer
			sendErr, receiveErr := transfer(t, noise(size), &got)
			require.NoError(t, sendErr)
			require.NoError(t, receiveErr)
			assert.True(t, bytes.Equal(noise(size), got.Bytes()), size)
		}
	})
}

// badMemory flips a bit in the receiver's buffer.
type badMemory struct{}

func (badMemory) Write(b []byte) (int, error) {
	b[0] ^= 1 //nolint:staticcheck // the damage is the point
	return len(b), nil
}

func TestDamageFailsBothEnds(t *testing.T) {
	sendErr, receiveErr := transfer(t, noise(100), badMemory{})
	assert.Error(t, sendErr)
	assert.ErrorIs(t, receiveErr, errChecksum)
}

func TestCommandsOnLoopback(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("other systems have only one loopback address")
	}
	const address = "127.0.71.4:7471"
	data, original, copied := noise(chunkLen+5), filepath.Join(t.TempDir(), "a"), filepath.Join(t.TempDir(), "b")
	require.NoError(t, os.WriteFile(original, data, 0o600))
	r, w := io.Pipe()
	go func() { w.CloseWithError(run(t.Context(), []string{"receive", address, copied}, w)) }()
	receiver := bufio.NewReader(r)
	_, err := receiver.ReadString('\n')
	require.NoError(t, err)

	var sender strings.Builder
	require.NoError(t, run(t.Context(), []string{"send", address, original}, &sender))
	sum := fmt.Sprintf("sha256 %x", sha256.Sum256(data))
	assert.Contains(t, sender.String(), "\r1048576 of 1048581 bytes\r1048581 of 1048581 bytes\n"+sum)
	rest, err := io.ReadAll(receiver)
	require.NoError(t, err)
	assert.Equal(t, sum+"\n", string(rest))
	got, err := os.ReadFile(copied)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(data, got))
}
