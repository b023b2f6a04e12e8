package sim

import (
	"bytes"
	"math/rand/v2"

	"github.com/goroce/goroce/bth"
	"github.com/goroce/goroce/qp"
)

// noise is where all test data comes from.
var noise = func() []byte {
	b := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

// An extent is a run of bytes in the arena.
type extent struct{ at, n int }

func (e extent) end() int                { return e.at + e.n }
func (e extent) overlaps(o extent) bool  { return e.at < o.end() && o.at < e.end() }
func (e extent) of(memory []byte) []byte { return memory[e.at:e.end():e.end()] }

// An arena is all the memory of all hosts, twice: what the stack works on, and
// what the model says that it should hold. Buffers lie between guard bytes,
// which are compared like the rest.
type arena struct {
	got, want []byte
	used      int
	random    *rand.Rand
}

func newArena() *arena { return &arena{got: make([]byte, 16<<20), want: make([]byte, 16<<20)} }

func (a *arena) someNoise(n int) []byte { return noise[a.random.IntN(len(noise)-n):][:n] }

// alloc returns n bytes of noise, aligned for atomics.
func (a *arena) alloc(n int) extent {
	const guard = 16
	padded := extent{a.used, (n + 2*guard + 7) &^ 7}
	a.used = padded.end()
	a.scribble(padded)
	return extent{padded.at + guard, n}
}

// allocScattered returns n bytes in up to three buffers, some perhaps empty.
func (a *arena) allocScattered(n int) (parts []extent) {
	for len(parts) < 2 && a.random.IntN(4) == 0 {
		size := a.random.IntN(n + 1)
		parts, n = append(parts, a.alloc(size)), n-size
	}
	return append(parts, a.alloc(n))
}

// scribble is the application reusing memory that the stack must be done with.
func (a *arena) scribble(parts ...extent) {
	for _, e := range parts {
		for ; e.n > 0; e.at, e.n = e.at+min(e.n, 1<<16), e.n-min(e.n, 1<<16) {
			copy(a.want[e.at:], a.someNoise(min(e.n, 1<<16)))
			copy(a.got[e.at:], a.want[e.at:e.at+min(e.n, 1<<16)])
		}
	}
}

// forgive accepts whatever the buffers hold.
func (a *arena) forgive(parts ...extent) {
	for _, e := range parts {
		copy(e.of(a.want), e.of(a.got))
	}
}

// forgivePart accepts any of data's bytes in place of those that were there.
func (a *arena) forgivePart(e extent, data []byte) {
	got, want := e.of(a.got), e.of(a.want)
	if bytes.Equal(got, want) {
		return
	}
	for i := range got {
		if got[i] == data[i] {
			want[i] = data[i]
		}
	}
}

// firstDifference returns the offset of a wrong byte, or -1.
func (a *arena) firstDifference(e extent) int {
	if bytes.Equal(e.of(a.got), e.of(a.want)) {
		return -1
	}
	i := 0
	for a.got[e.at+i] == a.want[e.at+i] {
		i++
	}
	return i
}

// spread stores data in buffers, starting offset bytes into them.
func spread(memory []byte, parts []extent, offset int, data []byte) {
	for _, e := range parts {
		skip := min(offset, e.n)
		offset, data = offset-skip, data[copy(e.of(memory)[skip:], data):]
	}
}

func joined(memory []byte, parts []extent) (data []byte) {
	for _, e := range parts {
		data = append(data, e.of(memory)...)
	}
	return data
}

// A zone is a registered part of the arena.
type zone struct {
	extent
	host    *Host
	region  *qp.Region
	revoked bool
}

func (z *zone) key() bth.RKey          { return z.region.Key() }
func (z *zone) addrOf(e extent) uint64 { return z.region.Addr() + uint64(e.at-z.at) }

func (a *arena) sges(z *zone, parts []extent) (first qp.SGE, more []qp.SGE) {
	for _, e := range parts {
		more = append(more, qp.SGE{Data: e.of(a.got), Region: z.region})
	}
	if len(more) == 0 {
		return qp.SGE{}, nil
	}
	return more[0], more[1:]
}
