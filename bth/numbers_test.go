package bth_test

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/goroce/goroce/bth"
)

func TestPSNArithmetic(t *testing.T) {
	assert.Equal(t, bth.PSN(0), bth.MaxPSN.Add(1))
	assert.Equal(t, bth.MaxPSN, bth.PSN(0).Add(-1))
	assert.Equal(t, 1, bth.PSN(0).Sub(bth.MaxPSN))
	assert.Equal(t, 1<<23-1, bth.PSN(1<<23-1).Sub(0))
	assert.Equal(t, -1<<23, bth.PSN(1<<23).Sub(0))
	assert.Equal(t, bth.MSN(0), bth.MSN(1<<24-1).Next())

	random := rand.New(rand.NewPCG(1, 1))
	for range 10000 {
		p, n := bth.PSN(random.IntN(1<<24)), random.IntN(1<<24)-1<<23
		q := p.Add(n)
		require.LessOrEqual(t, q, bth.MaxPSN)
		require.Equal(t, n, q.Sub(p))
		require.Equal(t, p, q.Add(-n))
	}
}

func TestPathMTUs(t *testing.T) {
	for i, m := range []bth.MTU{256, 512, 1024, 2048, 4096} {
		assert.True(t, m.Valid())
		assert.EqualValues(t, i+1, m.Code())
		assert.Equal(t, m, bth.MTUFromCode(m.Code()))
		for length, want := range map[uint32]int{0: 1, 1: 1, uint32(m): 1, uint32(m) + 1: 2, bth.MaxMessage: 1 << (23 - i)} {
			assert.Equal(t, want, m.Packets(length))
		}
	}
	for _, m := range []bth.MTU{-256, 0, 128, 1500, 8192} {
		assert.False(t, m.Valid())
	}
	assert.Zero(t, bth.MTUFromCode(0))
	assert.Zero(t, bth.MTUFromCode(6))
}

func TestTimerCodes(t *testing.T) {
	for code, microseconds := range [32]time.Duration{
		655360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1280, 1920,
		2560, 3840, 5120, 7680, 10240, 15360, 20480, 30720, 40960, 61440, 81920, 122880, 163840, 245760, 327680, 491520,
	} {
		nak := bth.RNRNAK(bth.RNRTimer(code))
		assert.EqualValues(t, 0x20+code, nak)
		assert.Equal(t, microseconds*time.Microsecond, nak.RNRTimer().Duration())
	}
	assert.Equal(t, 67108864*time.Nanosecond, bth.Timeout(14).Duration())
	assert.Equal(t, 8796093022208*time.Nanosecond, bth.Timeout(31).Duration())
}

func TestSyndromes(t *testing.T) {
	credits := [31]int{
		0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768,
		1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768,
	}
	for n := range 256 {
		s := bth.Syndrome(n)
		assert.Equal(t, n < 0x20, s.IsACK())
		assert.Equal(t, n >= 0x20 && n < 0x40, s.IsRNR())
		assert.Equal(t, n >= 0x60 && n < 0x80, s.IsNAK())
		got, counted := s.Credits()
		if assert.Equal(t, n < len(credits), counted) && counted {
			assert.Equal(t, credits[n], got)
		}
	}
}
