package testenv

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
)

const rocePackage = "github.com/goroce/goroce/cmd/roce"

var roceBinary = sync.OnceValues(buildRoce)

// RoceBinary returns the path of the roce command, built from this checkout
// once per test process. Every user may run it.
func RoceBinary(t testing.TB) string {
	t.Helper()
	if _, err := exec.LookPath("go"); err != nil {
		Skip(t, "needs the go command to build roce", "put it on the PATH")
	}
	path, err := roceBinary()
	if err != nil {
		t.Fatal(err)
	}
	return path
}

// buildRoce keeps one binary per checkout and user in the temporary folder, so
// that runs neither pile up copies nor link an unchanged program again.
func buildRoce() (string, error) {
	source, err := exec.Command("go", "list", "-f", "{{.Dir}}", rocePackage).Output()
	if err != nil {
		return "", fmt.Errorf("finding %s: %w", rocePackage, err)
	}
	sum := sha256.Sum256(source)
	dir := filepath.Join(os.TempDir(), fmt.Sprintf("goroce-test-%d-%x", os.Geteuid(), sum[:6]))
	if err := makeOwnDir(dir); err != nil {
		return "", err
	}
	path := filepath.Join(dir, "roce")
	if runtime.GOOS == "windows" {
		path += ".exe"
	}
	// Other test processes may be running the binary: replace it in one step.
	draft := fmt.Sprintf("%s.%d", path, os.Getpid())
	defer os.Remove(draft)
	_ = os.Link(path, draft) // lets go build see that there is nothing to do
	build := exec.Command("go", "build", "-buildvcs=false", "-o", draft, rocePackage)
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building roce: %w\n%s", err, out)
	}
	if err := os.Chmod(draft, 0o755); err != nil {
		return "", err
	}
	return path, os.Rename(draft, path)
}

// makeOwnDir refuses a folder that another user put there first.
func makeOwnDir(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	info, err := os.Lstat(dir)
	if err != nil {
		return err
	}
	if !info.IsDir() || !ownedByUs(info) {
		return fmt.Errorf("%s is not a folder of ours; remove it or set TMPDIR", dir)
	}
	return os.Chmod(dir, 0o755)
}
