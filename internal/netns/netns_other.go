//go:build !linux

package netns

import (
	"errors"
	"fmt"
	"os/exec"

	"github.com/vishvananda/netlink"
)

var errLinuxOnly = fmt.Errorf("network namespaces need Linux: %w", errors.ErrUnsupported)

// Namespace exists on Linux only; here New and everything else fail.
type Namespace struct{}

func New() (*Namespace, error)                                   { return nil, errLinuxOnly }
func Connect(*Namespace, string, *Namespace, string, Veth) error { return errLinuxOnly }
func Unprivileged(cmd *exec.Cmd) *exec.Cmd                       { return cmd }
func (*Namespace) Do(func() error) error                         { return errLinuxOnly }
func (*Namespace) DoUnprivileged(func() error) error             { return errLinuxOnly }
func (*Namespace) Start(*exec.Cmd) error                         { return errLinuxOnly }
func (*Namespace) Link(string, func(netlink.Link) error) error   { return errLinuxOnly }
func (*Namespace) Segment(string) error                          { return errLinuxOnly }
func (*Namespace) Address(byte) error                            { return errLinuxOnly }
func (*Namespace) AwaitUp(string) error                          { return errLinuxOnly }
func (*Namespace) Close() error                                  { return nil }
