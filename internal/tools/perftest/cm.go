package perftest

import (
	"context"
	"errors"
	"net/netip"

	"github.com/goroce/goroce/roce"
)

type control struct{}

var errNoCM = errors.New("-R and -z are not supported")

func (r *runner) meetOverCM(context.Context) (netip.Addr, func() error, error) {
	return netip.Addr{}, nil, errNoCM
}

func (r *runner) connectOverCM(context.Context, roce.QPConfig) error { return errNoCM }
