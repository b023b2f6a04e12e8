package testenv

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

type recorder struct {
	testing.TB
	skipped, failed string
}

func (r *recorder) Skipf(format string, args ...any)  { r.skipped = fmt.Sprintf(format, args...) }
func (r *recorder) Fatalf(format string, args ...any) { r.failed = fmt.Sprintf(format, args...) }

func TestStrictTurnsASkipIntoAFailure(t *testing.T) {
	t.Setenv(StrictVariable, "")
	r := &recorder{TB: t}
	NeedProgram(r, "no-such-program", "its-package")
	require.Contains(t, r.skipped, "apt-get install its-package")
	require.Empty(t, r.failed)

	t.Setenv(StrictVariable, "1")
	r = &recorder{TB: t}
	NeedProgram(r, "no-such-program", "its-package")
	require.Contains(t, r.failed, "no-such-program")
	require.Empty(t, r.skipped)
}
