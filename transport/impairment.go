package transport

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"
)

// An Impairment says how a network mistreats packets. Chances run from 0 to 1
// and are drawn for each packet on its own. The zero value does no harm.
type Impairment struct {
	// Seed fixes the draws: the same packets in the same order meet the same fate.
	Seed uint64

	Loss      float64
	Duplicate float64
	Corrupt   float64 // one bit flips after the ICRC was computed
	Reorder   float64 // the packet is held for ReorderDelay while later ones pass

	ReorderDelay time.Duration // zero means 200 µs
	Delay        time.Duration // added to every packet
	Jitter       time.Duration // up to this much more, at random; it too reorders

	// Direction says which of a link's packets [Impair] acts on. A [Fabric]
	// ignores it, since every packet crosses the fabric once.
	Direction Direction
}

// A Direction selects packets by which way they cross a link.
type Direction uint8

// The directions.
const (
	Outbound Direction = iota
	Inbound
	BothWays
)

const (
	defaultReorderDelay = 200 * time.Microsecond
	longestImpairDelay  = time.Hour
)

// ParseImpairment reads settings separated by commas, such as
// "loss=2%,dup=0.001,delay=5ms,seed=7". The chances are loss, dup, corrupt and
// reorder; the durations are delay, jitter and reorder-delay; dir is out (the
// default), in or both. An empty string is no impairment.
func ParseImpairment(spec string) (Impairment, error) {
	var m Impairment
	if strings.TrimSpace(spec) == "" {
		return m, nil
	}
	for setting := range strings.SplitSeq(spec, ",") {
		name, value, _ := strings.Cut(setting, "=")
		if want := m.set(strings.TrimSpace(name), strings.TrimSpace(value)); want != "" {
			return Impairment{}, fmt.Errorf("impairment %q: want %s", setting, want)
		}
	}
	return m, nil
}

// set applies one setting, or says what it should have been.
func (m *Impairment) set(name, value string) (want string) {
	chances := map[string]*float64{"loss": &m.Loss, "dup": &m.Duplicate, "corrupt": &m.Corrupt, "reorder": &m.Reorder}
	durations := map[string]*time.Duration{"delay": &m.Delay, "jitter": &m.Jitter, "reorder-delay": &m.ReorderDelay}
	var err error
	switch {
	case chances[name] != nil:
		number, percent := strings.CutSuffix(value, "%")
		p, err := strconv.ParseFloat(number, 64)
		if percent {
			p /= 100
		}
		if inRange := p >= 0 && p <= 1; err != nil || !inRange {
			return "a chance from 0% to 100%, or from 0 to 1"
		}
		*chances[name] = p
	case durations[name] != nil:
		d, err := time.ParseDuration(value)
		if err != nil || d < 0 || d > longestImpairDelay {
			return "a duration of at most an hour, such as 200us or 5ms"
		}
		*durations[name] = d
	case name == "seed":
		if m.Seed, err = strconv.ParseUint(value, 0, 64); err != nil {
			return "a whole number"
		}
	case name == "dir":
		var known bool
		if m.Direction, known = map[string]Direction{"out": Outbound, "in": Inbound, "both": BothWays}[value]; !known {
			return "out, in or both"
		}
	default:
		return "NAME=VALUE with a name from loss, dup, corrupt, reorder, reorder-delay, delay, jitter, dir and seed"
	}
	return ""
}

// harm is what an impairment does to one packet.
type harm struct {
	lost, duplicated, corrupted, reordered bool
	delay                                  time.Duration
}

func (m *Impairment) draw(r *rand.Rand) harm {
	happens := func(chance float64) bool { return chance > 0 && r.Float64() < chance }
	bounded := func(d time.Duration) time.Duration { return min(max(d, 0), longestImpairDelay) }
	if happens(m.Loss) {
		return harm{lost: true}
	}
	h := harm{duplicated: happens(m.Duplicate), corrupted: happens(m.Corrupt), reordered: happens(m.Reorder), delay: bounded(m.Delay)}
	if m.Jitter > 0 {
		h.delay += time.Duration(r.Int64N(int64(bounded(m.Jitter))))
	}
	if h.reordered {
		h.delay += bounded(cmp.Or(m.ReorderDelay, defaultReorderDelay))
	}
	return h
}

// flipBit damages a UDP payload. It spares the BTH's fifth byte, the only one
// in which the ICRC would not notice.
func flipBit(r *rand.Rand, data []byte) {
	const unprotected = 4
	if len(data) == 0 {
		return
	}
	at := r.IntN(len(data))
	if at == unprotected {
		at--
	}
	data[at] ^= 1 << r.IntN(8)
}
