package lab

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/goroce/goroce/conformance/agent"
)

// ErrNotReady means that this machine cannot run a lab as it is. The error
// that wraps it says why, and what to do.
var ErrNotReady = errors.New("the lab cannot run here")

// needs lists Debian packages, each with a file that shows that it is there.
var needs = []struct{ pkg, file string }{
	{"qemu-system-x86", "/usr/bin/qemu-system-x86_64"},
	{"busybox-static", "/var/lib/dpkg/info/busybox-static.md5sums"},
	{"cpio", "/bin/cpio"},
	{"kmod", "/sbin/depmod"},
	{"xz-utils", "/usr/bin/xz"},
	{"iproute2", "/usr/bin/rdma"},
	{"nftables", "/usr/sbin/nft"},
	{"gcc", "/usr/bin/gcc"},
	{"libc6-dev", "/usr/include/stdio.h"},
	{"libibverbs-dev", "/usr/include/infiniband/verbs.h"},
	{"librdmacm-dev", "/usr/include/rdma/rdma_verbs.h"},
	{"ibverbs-providers", "/etc/libibverbs.d/rxe.driver"},
	{"ibverbs-utils", "/usr/bin/ibv_rc_pingpong"},
	{"rdmacm-utils", "/usr/bin/rping"},
	{"perftest", "/usr/bin/ib_write_bw"},
}

// guestModules are loaded at boot. rxe asks the crypto API for CRC-32 without
// depending on a module that has it.
var guestModules = []string{
	"virtio_pci", "virtio_console", "virtio_net", "9pnet_virtio", "9p",
	"crc32_generic", "rdma_rxe", "rdma_ucm", "ib_uverbs", "8021q",
}

func missingPackages() (missing []string) {
	for _, need := range needs {
		if _, err := os.Stat(need.file); err != nil {
			missing = append(missing, need.pkg)
		}
	}
	return missing
}

func checkMachine() error {
	const remedy = "use such a machine, or a privileged debian:12 container"
	if runtime.GOOS != "linux" || runtime.GOARCH != "amd64" {
		return fmt.Errorf("%w: it needs Debian 12 on amd64; %s", ErrNotReady, remedy)
	}
	if _, err := os.Stat("/etc/debian_version"); err != nil {
		return fmt.Errorf("%w: it needs Debian 12's packages; %s", ErrNotReady, remedy)
	}
	if os.Geteuid() != 0 {
		return fmt.Errorf("%w: it needs root; run it with sudo", ErrNotReady)
	}
	return nil
}

// Check returns an error that matches [ErrNotReady] unless this machine is set
// up for the given kernels.
func Check(kernels ...Kernel) error {
	if err := checkMachine(); err != nil {
		return err
	}
	missing := missingPackages()
	for _, kernel := range kernels {
		if _, err := os.Stat(kernel.dir()); err != nil {
			missing = append(missing, "Linux "+string(kernel))
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf(`%w: it lacks %s; run "roce lab setup" as root`, ErrNotReady, strings.Join(missing, ", "))
	}
	return nil
}

// Setup installs the Debian packages that the lab lacks, and fetches and
// prepares the given kernels, or all. It installs no kernel on this machine.
// It tells progress what it does.
func Setup(ctx context.Context, progress io.Writer, kernels ...Kernel) error {
	if len(kernels) == 0 {
		kernels = Kernels()
	}
	if err := errors.Join(checkKernels(kernels), checkMachine()); err != nil {
		return err
	}
	update := sync.OnceValue(func() error {
		fmt.Fprintln(progress, "updating the package lists")
		_, err := run(ctx, "", "apt-get", "update", "-qq")
		return err
	})
	if missing := missingPackages(); len(missing) > 0 {
		if err := update(); err != nil {
			return err
		}
		fmt.Fprintln(progress, "installing", strings.Join(missing, " "))
		if _, err := run(ctx, "", "apt-get", append([]string{"install", "-qq", "--no-install-recommends"}, missing...)...); err != nil {
			return err
		}
	}
	if _, err := compileAgent(ctx); err != nil {
		return err
	}
	for _, kernel := range kernels {
		err := ensure(ctx, kernel.dir(), func(draft string) error {
			if err := update(); err != nil {
				return err
			}
			fmt.Fprintln(progress, "fetching Linux", kernel)
			return kernel.fetch(ctx, draft)
		})
		if err == nil {
			_, err = kernel.image(ctx)
		}
		if err != nil {
			return fmt.Errorf("preparing Linux %s: %w", kernel, err)
		}
		fmt.Fprintf(progress, "Linux %s is ready (%s)\n", kernel, kernel.release())
	}
	return nil
}

func compileAgent(ctx context.Context) (string, error) {
	return compile(ctx, agent.Program, agent.Source(), "-DCM", "-libverbs", "-lrdmacm")
}

func (l *Lab) installAgent(ctx context.Context) error {
	path, err := compileAgent(ctx)
	if err != nil {
		return err
	}
	return l.Install(agent.Program, path)
}

// dir holds the kernel as "vmlinuz", its "release" and its "modules".
func (k Kernel) dir() string { return cachePath("kernels", string(k)) }

func (k Kernel) release() string {
	release, _ := os.ReadFile(filepath.Join(k.dir(), "release"))
	return string(release)
}

// findRelease asks apt which build of the series is current.
func (k Kernel) findRelease(ctx context.Context) (string, error) {
	depends := regexp.MustCompile(`Depends: linux-image-(` + regexp.QuoteMeta(string(k)) + `\.\S+)`)
	for _, meta := range []string{"linux-image-" + string(k) + "-amd64", "linux-image-amd64"} {
		out, _ := run(ctx, "", "apt-cache", "depends", meta)
		if match := depends.FindStringSubmatch(out); match != nil {
			return match[1], nil
		}
	}
	return "", cmp.Or(ctx.Err(), errors.New("apt does not offer it; it needs Debian 12 with bookworm-security among its sources"))
}

// fetch unpacks Debian's package and keeps the little that a guest needs.
func (k Kernel) fetch(ctx context.Context, dir string) error {
	release, err := k.findRelease(ctx)
	if err != nil {
		return err
	}
	const script = `
		release=$1; shift
		apt-get download -qq "linux-image-$release"
		dpkg -x ./*.deb package
		[ -e package/lib ] || ln -s usr/lib package/lib
		depmod -b package "$release"
		mkdir modules
		modprobe -d package -S "$release" --show-depends -a "$@" >needed
		n=100
		for module in $(awk '$1 == "insmod" && !seen[$2]++ {print $2}' needed); do
			xz -dcf "$module" >"modules/$((n += 1))-$(basename "$module" .xz)"
		done
		mv "package/boot/vmlinuz-$release" vmlinuz
		printf %s "$release" >release
		rm -r package needed ./*.deb`
	_, err = run(ctx, dir, "sh", slices.Concat([]string{"-ec", script, "fetch", release}, guestModules)...)
	return err
}
