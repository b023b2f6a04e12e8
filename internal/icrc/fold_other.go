//go:build !amd64 || purego

package icrc

func update(reg uint32, p []byte) uint32 { return updatePortable(reg, p) }

func build(reg uint32, dst, header, payload []byte) uint32 {
	gather(dst, header, payload)
	return updatePortable(reg, dst)
}
