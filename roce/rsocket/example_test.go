package rsocket_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"

	"github.com/goroce/goroce/roce"
	"github.com/goroce/goroce/roce/rsocket"
	"github.com/goroce/goroce/transport"
)

// HTTP over RoCE. One device on a simulated fabric plays both hosts; a real one
// would come from roce.Open(roce.Config{}).
func Example() {
	ctx := context.Background()
	link := must(transport.NewFabric(transport.FabricConfig{RealTime: true}).Attach(netip.MustParseAddr("192.0.2.1")))
	device := must(roce.Open(roce.Config{Link: link}))
	defer device.Close()

	listener := must(rsocket.Listen(ctx, device, ":80"))
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "you asked for ", r.URL.Path)
	})}
	go func() { _ = server.Serve(listener) }()
	defer server.Close()

	client := &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return rsocket.Dial(ctx, device, address)
		},
	}}
	defer client.CloseIdleConnections()
	response := must(client.Get("http://192.0.2.1/rdma"))
	defer response.Body.Close()
	fmt.Printf("%s\n", must(io.ReadAll(response.Body)))
	// Output: you asked for /rdma
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
