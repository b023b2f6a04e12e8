package bth_test

import (
	"bytes"
	"encoding/hex"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/bth"
)

func unhex(t testing.TB, text string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	require.NoError(t, err)
	return b
}

// A SEND of "hello", with ICRCs worked out apart from this package.
const (
	helloUDP  = "c00012b700200000 0430ffff0000001180000001 68656c6c6f000000"
	helloIPv4 = "45000034123440004011a481c0000201c0000202" + helloUDP + "56f9ebb8"
	helloIPv6 = "6000000000201140 20010db8000000000000000000000001 20010db8000000000000000000000002" + helloUDP + "1330f602"
)

func TestICRCVectors(t *testing.T) {
	hello := bth.Packet{BTH: bth.BTH{Opcode: bth.RCSendOnly, PKey: bth.DefaultPKey, DestQP: 0x11, AckReq: true, PSN: 1}, Payload: []byte("hello")}
	at := netip.MustParseAddrPort
	for want, e := range map[string]bth.Envelope{
		helloIPv4: {Src: at("192.0.2.1:49152"), Dst: at("192.0.2.2:4791"), ID: 0x1234, HopLimit: 64},
		helloIPv6: {Src: at("[2001:db8::1]:49152"), Dst: at("[2001:db8::2]:4791"), HopLimit: 64},
	} {
		assert.Equal(t, unhex(t, want), e.Append(nil, hello.Append(nil)))
		var decoded bth.Envelope
		payload, err := decoded.Decode(append(unhex(t, want), "link padding"...))
		require.NoError(t, err)
		assert.Equal(t, e, decoded)
		assert.True(t, decoded.Verify(payload))
	}
}

func TestICRCCoversAllButTheVariantFields(t *testing.T) {
	for text, variant := range map[string]string{
		helloIPv4: "00ff000000000000ff00ffff0000000000000000 000000000000ffff 00000000ff",
		helloIPv6: "0fffffff000000ff" + strings.Repeat("00", 32) + "000000000000ffff 00000000ff",
	} {
		raw := unhex(t, text)
		mask := append(unhex(t, variant), make([]byte, len(raw))...)
		for bit := range 8 * len(raw) {
			flipped := bytes.Clone(raw)
			flipped[bit/8] ^= 1 << (bit % 8)
			var e bth.Envelope
			payload, err := e.Decode(flipped)
			require.Equal(t, mask[bit/8]>>(bit%8)&1 == 1, err == nil && e.Verify(payload), "byte %d, bit %d", bit/8, bit%8)
		}
	}
}

func TestEnvelopeRefusesCutPackets(t *testing.T) {
	for _, text := range []string{helloIPv4, helloIPv6} {
		raw := unhex(t, text)
		for n := range raw {
			_, err := new(bth.Envelope).Decode(raw[:n])
			require.ErrorIs(t, err, bth.ErrNotUDP)
		}
	}
}

func FuzzEnvelope(f *testing.F) {
	f.Add(unhex(f, helloIPv4))
	f.Add(unhex(f, helloIPv6))
	f.Fuzz(func(t *testing.T, raw []byte) {
		var e, again bth.Envelope
		payload, err := e.Decode(raw)
		if err != nil {
			return
		}
		got, err := again.Decode(append(e.AppendHeaders(nil, len(payload)), payload...))
		require.NoError(t, err)
		require.Equal(t, e, again)
		require.Equal(t, payload, got)
		require.Equal(t, e.Verify(payload), again.Verify(got))
	})
}
