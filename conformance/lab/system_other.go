//go:build !linux

package lab

import (
	"errors"
	"io"
	"os"
	"os/exec"
)

// Start and Setup refuse other systems before any of these is reached.

func tryLock(*os.File) (bool, error)                 { return false, errors.ErrUnsupported }
func socketPair() (_, _ *os.File, _ error)           { return nil, nil, errors.ErrUnsupported }
func openTAP(string) (*os.File, error)               { return nil, errors.ErrUnsupported }
func detach(*exec.Cmd)                               {}
func (*Node) startOnHost(Command) (job, error)       { return nil, errors.ErrUnsupported }
func (*Lab) capture(io.Writer) (func() error, error) { return nil, errors.ErrUnsupported }
