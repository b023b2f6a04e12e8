package roce

import (
	"encoding/binary"
	"fmt"

	"github.com/goroce/goroce/bth"
)

// A RemoteBuffer describes memory to the peer that is to use it. Whoever has
// the description has the access, so hand it to that peer alone.
type RemoteBuffer struct {
	Addr   uint64   `json:"addr"`
	Length uint64   `json:"length"`
	Key    bth.RKey `json:"key"`
}

// RemoteBufferLen is the length of a RemoteBuffer's binary form: address,
// length and key, each big-endian.
const RemoteBufferLen = 20

// Slice describes length bytes at offset, cut short at the end of b.
func (b RemoteBuffer) Slice(offset, length uint64) RemoteBuffer {
	offset = min(offset, b.Length)
	return RemoteBuffer{Addr: b.Addr + offset, Length: min(length, b.Length-offset), Key: b.Key}
}

// String leaves the key out, so that a log does not give access away.
func (b RemoteBuffer) String() string { return fmt.Sprintf("%d bytes at %#x", b.Length, b.Addr) }

// AppendBinary appends the binary form. It never fails.
func (b RemoteBuffer) AppendBinary(to []byte) ([]byte, error) {
	to = binary.BigEndian.AppendUint64(to, b.Addr)
	to = binary.BigEndian.AppendUint64(to, b.Length)
	return binary.BigEndian.AppendUint32(to, uint32(b.Key)), nil
}

// MarshalBinary returns the binary form. It never fails.
func (b RemoteBuffer) MarshalBinary() ([]byte, error) { return b.AppendBinary(nil) }

// UnmarshalBinary reads the binary form.
func (b *RemoteBuffer) UnmarshalBinary(data []byte) error {
	if len(data) != RemoteBufferLen {
		return invalid("a remote buffer's description has %d bytes, not %d", RemoteBufferLen, len(data))
	}
	b.Addr, b.Length = binary.BigEndian.Uint64(data), binary.BigEndian.Uint64(data[8:])
	b.Key = bth.RKey(binary.BigEndian.Uint32(data[16:]))
	return nil
}
