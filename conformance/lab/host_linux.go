package lab

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// hostJob is a command on the host side.
type hostJob struct {
	cmd   *exec.Cmd
	mu    sync.Mutex
	ended bool // its process id may be someone else's
}

func (n *Node) startOnHost(c Command) (job, error) {
	// env looks the program up on the lab's PATH, not on ours.
	cmd := exec.Command("env", append([]string{"--"}, c.Args...)...)
	cmd.Env = append(os.Environ(), n.lab.environment(os.Getenv("PATH")+":"+systemPath)...)
	cmd.Stdout, cmd.Stderr = c.Stdout, c.Stderr
	cmd.WaitDelay = 10 * time.Second // for a daemon that keeps the pipes open
	file, isFile := c.Stdin.(*os.File)
	// Only the foreground process group may read a terminal.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: !isFile || !term.IsTerminal(int(file.Fd()))}
	var stdin io.WriteCloser
	if isFile {
		cmd.Stdin = file
	} else if c.Stdin != nil {
		r, w, err := os.Pipe()
		if err != nil {
			return nil, err
		}
		defer r.Close()
		cmd.Stdin, stdin = r, w
	}
	err := n.ns.Start(cmd)
	if stdin != nil {
		go func() {
			if err == nil {
				_, _ = io.Copy(stdin, c.Stdin)
			}
			stdin.Close()
		}()
	}
	return &hostJob{cmd: cmd}, err
}

func (j *hostJob) Signal(signal syscall.Signal) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.ended || unix.Kill(-j.cmd.Process.Pid, signal) == nil {
		return nil
	}
	return j.cmd.Process.Signal(signal)
}

func (j *hostJob) Wait() (int, error) {
	// Leave it a zombie for now, so that its id still names its group.
	for errors.Is(unix.Waitid(unix.P_PID, j.cmd.Process.Pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
	}
	_ = j.Signal(unix.SIGKILL)
	j.mu.Lock()
	j.ended = true
	j.mu.Unlock()
	err := j.cmd.Wait()
	if j.cmd.ProcessState == nil {
		return 0, err
	}
	if status := j.cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		return 128 + int(status.Signal()), nil
	}
	return j.cmd.ProcessState.ExitCode(), nil
}
