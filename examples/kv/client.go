package main

import (
	"context"
	"errors"
	"slices"

	"github.com/goroce/goroce/roce"
)

var (
	errNotFound = errors.New("no such key")
	errFull     = errors.New("the key's bucket is full")
)

// A client may get from many goroutines, and put from one.
type client struct {
	conn  *roce.Conn
	table roce.RemoteBuffer
}

func newClient(conn *roce.Conn) (*client, error) {
	c := &client{conn: conn}
	if err := c.table.UnmarshalBinary(conn.PrivateData()[:roce.RemoteBufferLen]); err != nil || c.table.Length != tableLen {
		return nil, errors.New("the peer is not a kv server")
	}
	return c, nil
}

func (c *client) get(ctx context.Context, key string) (string, error) {
	const tries = 10
	bucket := make([]byte, bucketLen)
	for range tries {
		if err := c.conn.Read(ctx, c.table.Slice(uint64(bucketOffset(key)), bucketLen), bucket); err != nil {
			return "", err
		}
		torn := false
		for slot := range slices.Chunk(bucket, slotLen) {
			held, value, whole := decode(slot)
			if held == key && key != "" {
				return value, nil
			}
			torn = torn || !whole
		}
		if !torn {
			return "", errNotFound
		}
	}
	return "", errors.New("the key's bucket keeps changing or is damaged")
}

func (c *client) put(ctx context.Context, key, value string) error {
	slot, err := encode(key, value)
	if err != nil {
		return err
	}
	if err := c.conn.Send(ctx, slot); err != nil {
		return err
	}
	var answer [1]byte
	if _, err := c.conn.Receive(ctx, answer[:]); err != nil || answer[0] == stored {
		return err
	}
	return errFull
}
