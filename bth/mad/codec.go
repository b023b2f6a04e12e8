package mad

import (
	"math/bits"
	"net/netip"
)

// A codec moves fields between a struct and its bytes, in either direction, so
// that each layout is written down once. It writes into zeroed bytes.
type codec struct {
	b     []byte
	write bool
}

type unsigned interface {
	~uint8 | ~uint16 | ~uint32 | ~uint64
}

// number moves a big-endian field of size whole bytes.
func number[T unsigned](c codec, offset, size int, v *T) {
	var read uint64
	for i := range size {
		if c.write {
			c.b[offset+i] |= byte(uint64(*v) >> (8 * (size - 1 - i)))
		}
		read = read<<8 | uint64(c.b[offset+i])
	}
	if !c.write {
		*v = T(read)
	}
}

// masked moves a field that takes up part of one byte.
func masked[T ~uint8](c codec, offset int, mask uint8, v *T) {
	shift := bits.TrailingZeros8(mask)
	if c.write {
		c.b[offset] |= uint8(*v) << shift & mask
	} else {
		*v = T(c.b[offset] & mask >> shift)
	}
}

func (c codec) flag(offset int, mask uint8, v *bool) {
	switch {
	case !c.write:
		*v = c.b[offset]&mask != 0
	case *v:
		c.b[offset] |= mask
	}
}

func (c codec) bytes(offset int, v []byte) {
	if c.write {
		copy(c.b[offset:], v)
	} else {
		copy(v, c.b[offset:])
	}
}

// gid moves a GID, which on RoCEv2 is an IP address with IPv4 mapped into IPv6.
func (c codec) gid(offset int, v *netip.Addr) {
	gid := v.As16()
	c.bytes(offset, gid[:])
	if !c.write && gid != [16]byte{} {
		*v = netip.AddrFrom16(gid).Unmap()
	}
}

func (c codec) from(offset int) codec { return codec{c.b[offset:], c.write} }
