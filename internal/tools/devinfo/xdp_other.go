//go:build !linux

package devinfo

import (
	"errors"

	"github.com/goroce/goroce/internal/tools/device"
)

func xdpObstacle(*device.Adapter) error { return errors.New("it needs Linux") }
