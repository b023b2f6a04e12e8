// Filecopy copies a file by RDMA WRITEs, shows its progress, and has the receiver
// check its SHA-256.
//
//	filecopy receive 127.0.0.1:7471 copy.bin
//	filecopy send 127.0.0.1:7471 original.bin
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"

	"github.com/goroce/goroce/roce"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:], os.Stdout)
	if stop(); err != nil {
		fmt.Fprintln(os.Stderr, "filecopy:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out io.Writer) error {
	switch {
	case len(args) == 3 && args[0] == "send":
		return sendFile(ctx, args[1], args[2], out)
	case len(args) == 3 && args[0] == "receive":
		return receiveFile(ctx, args[1], args[2], out)
	}
	return errors.New("usage: filecopy receive HOST:PORT FILE | filecopy send HOST:PORT FILE")
}

func sendFile(ctx context.Context, address, name string, out io.Writer) error {
	file, err := os.Open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	conn, err := roce.Dial(ctx, address)
	if err != nil {
		return err
	}
	defer conn.Close()
	sum, err := send(ctx, conn, file, func(sent int64) { fmt.Fprintf(out, "\r%d of %d bytes", sent, info.Size()) })
	if fmt.Fprintln(out); err == nil {
		fmt.Fprintf(out, "sha256 %x, confirmed by the receiver\n", sum)
	}
	return err
}

// receiveFile gives the file its name only once it is whole and right.
func receiveFile(ctx context.Context, address, name string, out io.Writer) error {
	file, err := os.CreateTemp(filepath.Dir(name), ".filecopy")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	listener, err := roce.Listen(ctx, address)
	if err != nil {
		return err
	}
	fmt.Fprintln(out, "waiting on", listener.Addr())
	conn, err := listener.Accept(ctx)
	if listener.Close(); err != nil {
		return err
	}
	defer conn.Close()
	sum, err := receive(ctx, conn, file, func() error {
		if err := file.Close(); err != nil {
			return err
		}
		return os.Rename(file.Name(), name)
	})
	if err == nil {
		fmt.Fprintf(out, "sha256 %x\n", sum)
	}
	return err
}
