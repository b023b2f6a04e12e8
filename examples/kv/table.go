package main

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
)

// The table is an array of slots. A key lives in one of a short run of them,
// its bucket, so that one READ finds it. A slot holds a CRC of the rest, the
// lengths of key and value in a byte each, and then both. Unused, it is all zero.
const (
	slotLen     = 256
	slotHeader  = 6
	bucketSlots = 8
	bucketLen   = bucketSlots * slotLen
	tableLen    = 4096 * bucketLen
)

func bucketOffset(key string) int {
	return int(crc32.ChecksumIEEE([]byte(key))%(tableLen/bucketLen)) * bucketLen
}

func encode(key, value string) ([]byte, error) {
	if key == "" || len(key)+len(value) > slotLen-slotHeader {
		return nil, fmt.Errorf("a key cannot be empty, and with its value may take at most %d bytes", slotLen-slotHeader)
	}
	slot := make([]byte, slotLen)
	slot[4], slot[5] = byte(len(key)), byte(len(value))
	copy(slot[slotHeader:], key+value)
	binary.BigEndian.PutUint32(slot, crc32.ChecksumIEEE(slot[4:]))
	return slot, nil
}

// decode returns an empty key for an unused slot. RDMA does not promise that a
// READ sees a slot whole while it changes, so whole may be false.
func decode(slot []byte) (key, value string, whole bool) {
	if [slotLen]byte(slot) == [slotLen]byte{} {
		return "", "", true
	}
	text, keyLen, valueLen := slot[slotHeader:], int(slot[4]), int(slot[5])
	if binary.BigEndian.Uint32(slot) != crc32.ChecksumIEEE(slot[4:]) || keyLen+valueLen > len(text) {
		return "", "", false
	}
	return string(text[:keyLen]), string(text[keyLen:][:valueLen]), true
}
