package transport

import (
	"bytes"
	"io"
	"testing"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/bth"
)

func TestCaptureRecordsBothDirections(t *testing.T) {
	f, a, b := simPair(t, FabricConfig{Delay: time.Microsecond, MTU: 1500}, 8)
	var file bytes.Buffer
	a = newSimHost(t, Capture(a.Link, &file), Path{Dst: simB}, 8)
	a.send(1)
	a.out.Payload = make([]byte, 2000)
	a.send(1) // too long to be sent, so not recorded
	b.send(1)
	f.AdvanceTo(f.NextEvent())
	require.Equal(t, []int{0}, a.numbers())
	require.NoError(t, a.Close())

	reader, err := pcapgo.NewReader(&file)
	require.NoError(t, err)
	require.Equal(t, layers.LinkTypeRaw, reader.LinkType())
	for i, src := range []string{simA.String(), simB.String()} {
		data, info, err := reader.ReadPacketData()
		require.NoError(t, err)
		assert.EqualValues(t, 1000*i, info.Timestamp.UnixNano())
		packet := gopacket.NewPacket(data, reader.LinkType(), gopacket.Default)
		assert.Equal(t, src, packet.NetworkLayer().NetworkFlow().Src().String())
		var e bth.Envelope
		payload, err := e.Decode(data)
		require.NoError(t, err)
		assert.True(t, e.Verify(payload))
	}
	_, _, err = reader.ReadPacketData()
	assert.ErrorIs(t, err, io.EOF)
}

func TestCaptureReportsAFailedWriteAtClose(t *testing.T) {
	_, a, b := simPair(t, FabricConfig{RealTime: true}, 8)
	reader, writer := io.Pipe()
	reader.Close()
	a = newSimHost(t, Capture(a.Link, writer), Path{Dst: simB}, 8)
	a.send(2)
	assert.Equal(t, []int{0, 1}, b.numbers())
	assert.ErrorIs(t, a.Close(), io.ErrClosedPipe)
	assert.NoError(t, a.Close())
}
