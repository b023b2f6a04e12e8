package bth_test

import (
	"errors"
	"flag"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"
	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/bth"
)

var captureDir = flag.String("captures", "../testdata/captures", "folder of Ethernet pcap files that must decode and re-encode")

// capturedIPPackets returns a file's RoCEv2 packets, from the IP header on.
// They are picked out by gopacket, so that our own decoder cannot skip any.
func capturedIPPackets(t testing.TB, path string) (packets [][]byte) {
	file, err := os.Open(path)
	require.NoError(t, err)
	defer file.Close()
	reader, err := pcapgo.NewReader(file)
	require.NoError(t, err)
	for {
		frame, _, err := reader.ReadPacketData()
		if errors.Is(err, io.EOF) {
			return packets
		}
		require.NoError(t, err)
		parsed := gopacket.NewPacket(frame, reader.LinkType(), gopacket.Default)
		if udp, ok := parsed.TransportLayer().(*layers.UDP); ok && udp.DstPort == bth.UDPPort {
			ip := parsed.NetworkLayer()
			packets = append(packets, append(append([]byte{}, ip.LayerContents()...), ip.LayerPayload()...))
		}
	}
}

func TestCapturedPacketsSurviveARoundTrip(t *testing.T) {
	paths, err := filepath.Glob(filepath.Join(*captureDir, "*.pcap"))
	require.NoError(t, err)
	total := 0
	for _, path := range paths {
		for n, raw := range capturedIPPackets(t, path) {
			var e bth.Envelope
			var p bth.Packet
			payload, err := e.Decode(raw)
			require.NoError(t, err, "%s, RoCE packet %d", path, n)
			require.True(t, e.Verify(payload), "%s, RoCE packet %d", path, n)
			require.NoError(t, p.Decode(payload), "%s, RoCE packet %d", path, n)
			require.Equal(t, raw, e.Append(nil, p.Append(nil)), "%s, RoCE packet %d", path, n)
			total++
		}
	}
	require.NotZero(t, total)
	t.Logf("%d packets in %d files", total, len(paths))
}
