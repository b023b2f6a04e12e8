// Package testenv says what a test needs from the machine. A test whose need
// is not met is skipped with the reason and the remedy; with
// GOROCE_TEST_STRICT=1, as in CI, it fails instead.
package testenv

import (
	"os"
	"os/exec"
	"runtime"
	"testing"
)

// StrictVariable names the environment variable that turns skips into failures.
const StrictVariable = "GOROCE_TEST_STRICT"

// Skip ends a test that cannot run here.
func Skip(t testing.TB, reason, remedy string) {
	t.Helper()
	if os.Getenv(StrictVariable) == "1" {
		t.Fatalf("%s; %s (%s=1 forbids skipping)", reason, remedy, StrictVariable)
		return
	}
	t.Skipf("%s; %s", reason, remedy)
}

// NeedTime skips a slow test under -short, strict or not: the race and
// emulated runs use -short to leave out the lab.
func NeedTime(t testing.TB) {
	t.Helper()
	if testing.Short() {
		t.Skip("too slow for -short; run without it")
	}
}

// NeedRoot skips unless the test runs as root on Linux.
func NeedRoot(t testing.TB) {
	t.Helper()
	switch {
	case runtime.GOOS != "linux":
		Skip(t, "needs root on Linux", "run it on a Linux machine")
	case os.Geteuid() != 0:
		Skip(t, "needs root", `run it with "sudo -E go test"`)
	}
}

// NeedProgram returns the path of a program, or skips, naming the Debian
// package that holds it.
func NeedProgram(t testing.TB, name, debianPackage string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		Skip(t, "needs the program "+name, `install it with "apt-get install `+debianPackage+`"`)
	}
	return path
}
