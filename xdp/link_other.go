//go:build !linux

package xdp

import (
	"errors"
	"fmt"

	"github.com/goroce/goroce/transport"
)

func open(Config) (transport.Link, error) {
	return nil, fmt.Errorf("AF_XDP needs Linux; use the udp link: %w", errors.ErrUnsupported)
}
