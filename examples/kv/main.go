// Kv is a key-value store whose readers never trouble the server's program:
// they READ its hash table straight from its memory. Only changes are messages.
//
//	kv serve 127.0.0.1:7471
//	kv put 127.0.0.1:7471 colour green
//	kv get 127.0.0.1:7471 colour
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/signal"

	"github.com/goroce/goroce/roce"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:], os.Stdout)
	if stop(); err != nil {
		fmt.Fprintln(os.Stderr, "kv:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out io.Writer) error {
	if len(args) == 0 || len(args) != map[string]int{"serve": 2, "get": 3, "put": 4}[args[0]] {
		return errors.New("usage: kv serve IP:PORT | kv get HOST:PORT KEY | kv put HOST:PORT KEY VALUE")
	}
	if args[0] == "serve" {
		at, err := netip.ParseAddrPort(args[1])
		if err != nil {
			return err
		}
		device, err := roce.Open(roce.Config{Addr: at.Addr()})
		if err != nil {
			return err
		}
		defer device.Close()
		s, err := listen(ctx, device, args[1])
		if err != nil {
			return err
		}
		fmt.Fprintln(out, "serving on", s.listener.Addr())
		return s.serve(ctx)
	}

	conn, err := roce.Dial(ctx, args[1])
	if err != nil {
		return err
	}
	defer conn.Close()
	c, err := newClient(conn)
	if err != nil {
		return err
	}
	if args[0] == "put" {
		return c.put(ctx, args[2], args[3])
	}
	value, err := c.get(ctx, args[2])
	if err == nil {
		fmt.Fprintf(out, "%q\n", value)
	}
	return err
}
