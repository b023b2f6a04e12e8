package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPeerExitStatus(t *testing.T) {
	dir, err := os.MkdirTemp("", "peer") // t.TempDir is too long for a socket on some systems
	require.NoError(t, err)
	defer os.RemoveAll(dir)
	// Nobody connects to the socket, so no frame goes anywhere.
	peer := "peer --remote-addr 192.0.2.2 --remote-qpn 0x77 --duration 10ms --frame-listen " + filepath.Join(dir, "s")
	for flags, want := range map[string]struct {
		status int
		says   string
	}{
		" --local-addr 192.0.2.1 --json":      {0, `"msg":"done"`},
		" --local-addr 192.0.2.1 --op read":   {1, "before --op read had completed"},
		" --local-addr 192.0.2.1 --fault x":   {2, "start with drop"},
		" --local-addr 192.0.2.1 --mtu 1500":  {2, "--mtu"},
		" --local-addr 2001:db8::1 --psn 0x1": {2, "both be IPv4"},
		"":                                    {2, "--local-addr"},
	} {
		got := runLine(t.Context(), peer+flags)
		assert.Equal(t, want.status, got.status, flags)
		assert.Contains(t, got.stdout+got.stderr, want.says)
	}
}
