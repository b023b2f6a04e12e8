// Hello is RDMA in twenty lines: a server exposes some memory, and a client
// reads it without the server's program taking part.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/goroce/goroce/roce"
)

var address = "localhost:7471"

func main() {
	ctx := context.Background()
	listener := must(roce.Listen(ctx, address))
	defer listener.Close()
	go func() { // the server
		conn := must(listener.Accept(ctx))
		region := must(conn.PD().Register([]byte("hello, RDMA"), roce.RemoteRead))
		check(conn.Send(ctx, must(region.Remote().MarshalBinary())))
	}()

	conn := must(roce.Dial(ctx, address))
	defer conn.Close()
	message := make([]byte, roce.RemoteBufferLen)
	must(conn.Receive(ctx, message))
	var remote roce.RemoteBuffer
	check(remote.UnmarshalBinary(message))
	text := make([]byte, remote.Length)
	check(conn.Read(ctx, remote, text))
	fmt.Printf("%q\n", text)
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
