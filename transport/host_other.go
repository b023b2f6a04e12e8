//go:build !linux

package transport

import "github.com/goroce/goroce/internal/hostnet"

func openSystemUDP(host *hostnet.Host, cfg UDPConfig) (Link, error) {
	return openPortableUDP(host, cfg)
}
