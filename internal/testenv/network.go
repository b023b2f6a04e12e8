package testenv

import (
	"testing"

	"github.com/goroce/goroce/internal/netns"
)

// Namespace returns a private network namespace that ends with the test.
func Namespace(t testing.TB) *netns.Namespace {
	t.Helper()
	NeedRoot(t)
	ns, err := netns.New()
	if err != nil {
		Skip(t, err.Error(), "run it where network namespaces can be made")
	}
	t.Cleanup(func() { ns.Close() })
	return ns
}

// Pair returns two namespaces joined by a veth pair; they end with the test.
func Pair(t testing.TB, veth netns.Veth) *netns.Pair {
	t.Helper()
	Namespace(t).Close() // skips where there can be none; any later error is a failure
	pair, err := netns.NewPair(veth)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { pair.Close() })
	return pair
}
