package roce_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"strings"

	"github.com/goroce/goroce/roce"
	"github.com/goroce/goroce/transport"
)

// simulatedDevices opens devices at 192.0.2.1 and 192.0.2.2 on a simulated
// fabric. On a real network, each host would call roce.Open(roce.Config{}).
func simulatedDevices() (near, far *roce.Device) {
	fabric := transport.NewFabric(transport.FabricConfig{RealTime: true})
	open := func(addr string) *roce.Device {
		return must(roce.Open(roce.Config{Link: must(fabric.Attach(netip.MustParseAddr(addr)))}))
	}
	return open("192.0.2.1"), open("192.0.2.2")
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

// A client writes into a server's memory and then tells it so.
func Example() {
	ctx := context.Background()
	near, far := simulatedDevices()
	defer near.Close()
	defer far.Close()
	listener := must(far.Listen(ctx, ":7471", roce.ConnConfig{}))

	go func() {
		conn := must(near.Dial(ctx, "192.0.2.2:7471", roce.ConnConfig{}))
		defer conn.Close()
		message := make([]byte, roce.RemoteBufferLen)
		must(conn.Receive(ctx, message))
		var remote roce.RemoteBuffer
		check(remote.UnmarshalBinary(message))
		check(conn.Write(ctx, remote, []byte("hello")))
		check(conn.Send(ctx, nil))
	}()

	conn := must(listener.Accept(ctx))
	defer conn.Close()
	region := must(conn.PD().Register(make([]byte, 5), roce.RemoteWrite))
	check(conn.Send(ctx, must(region.Remote().MarshalBinary())))
	must(conn.Receive(ctx, nil))
	fmt.Printf("%s\n", region.Bytes())
	<-conn.Done()
	// Output: hello
}

// The verbs, without the connection manager: the two sides exchange endpoints by
// any means, post work, and read completions.
func Example_verbs() {
	ctx := context.Background()
	near, far := simulatedDevices()
	defer near.Close()
	defer far.Close()
	newQP := func(device *roce.Device, addr string) (*roce.QP, *roce.CQ, roce.Endpoint) {
		cq := must(device.CreateCQ(16))
		qp := must(must(device.AllocPD()).CreateQP(roce.QPConfig{SendCQ: cq}))
		return qp, cq, roce.Endpoint{Addr: netip.MustParseAddr(addr), QPN: qp.QPN(), PSN: qp.PSN()}
	}
	sender, _, senderEnd := newQP(near, "192.0.2.1")
	receiver, cq, receiverEnd := newQP(far, "192.0.2.2")

	buf := make([]byte, 64)
	must(receiver.PostRecv(roce.RecvWR{ID: 1, Local: roce.SGE{Data: buf}}))
	check(receiver.Connect(senderEnd, roce.ConnectOptions{}))
	check(sender.Connect(receiverEnd, roce.ConnectOptions{}))
	must(sender.PostSend(roce.SendWR{Op: roce.OpSendImm, Imm: 42, Local: roce.SGE{Data: []byte("hello")}}))

	done := make([]roce.Completion, 1)
	must(cq.Wait(ctx, done))
	check(done[0].Err())
	fmt.Printf("%s with immediate %d\n", buf[:done[0].Length], done[0].Imm)
	// Output: hello with immediate 42
}

// Clients draw tickets from a counter in a server's memory.
func ExampleConn_FetchAdd() {
	ctx := context.Background()
	near, far := simulatedDevices()
	defer near.Close()
	defer far.Close()
	pd := must(far.AllocPD())
	counter := must(pd.Register(make([]byte, 8), roce.RemoteAtomic))
	listener := must(far.Listen(ctx, ":7471", roce.ConnConfig{PD: pd, PrivateData: must(counter.Remote().MarshalBinary())}))

	for range 2 {
		go func() { must(listener.Accept(ctx)) }()
		conn := must(near.Dial(ctx, "192.0.2.2:7471", roce.ConnConfig{}))
		var remote roce.RemoteBuffer
		check(remote.UnmarshalBinary(conn.PrivateData()[:roce.RemoteBufferLen]))
		fmt.Println("ticket", must(conn.FetchAdd(ctx, remote, 1)))
		conn.Close()
	}
	// Output:
	// ticket 0
	// ticket 1
}

// A server looks at a request and refuses it.
func ExampleListener_Next() {
	ctx := context.Background()
	near, far := simulatedDevices()
	defer near.Close()
	defer far.Close()
	listener := must(far.Listen(ctx, ":7471", roce.ConnConfig{}))
	go func() {
		if request := must(listener.Next(ctx)); request.PrivateData()[0] != 2 {
			check(request.Reject([]byte("use version 2")))
		}
	}()

	_, err := near.Dial(ctx, "192.0.2.2:7471", roce.ConnConfig{PrivateData: []byte{1}})
	fmt.Println(err)
	if rejected, ok := errors.AsType[*roce.RejectedError](err); ok {
		fmt.Printf("%q\n", strings.TrimRight(string(rejected.PrivateData), "\x00"))
	}
	// Output:
	// dial 192.0.2.2:7471: rejected: refused by the program (reason 28)
	// "use version 2"
}

// The connection manager connects a queue pair that the caller made and drives.
func ExampleDevice_Dial_ownQueuePair() {
	ctx := context.Background()
	near, far := simulatedDevices()
	defer near.Close()
	defer far.Close()
	listener := must(far.Listen(ctx, ":7471", roce.ConnConfig{}))
	go func() {
		conn := must(listener.Accept(ctx))
		defer conn.Close()
		check(conn.Send(ctx, []byte("welcome")))
	}()

	cq := must(near.CreateCQ(16))
	qp := must(must(near.AllocPD()).CreateQP(roce.QPConfig{SendCQ: cq}))
	buf := make([]byte, 64)
	must(qp.PostRecv(roce.RecvWR{Local: roce.SGE{Data: buf}})) // before the peer can send
	conn := must(near.Dial(ctx, "192.0.2.2:7471", roce.ConnConfig{QP: qp}))
	defer conn.Close()

	done := make([]roce.Completion, 1)
	must(cq.Wait(ctx, done))
	fmt.Printf("%s\n", buf[:done[0].Length])
	<-conn.Done()
	fmt.Println(conn.Err())
	// Output:
	// welcome
	// the peer has disconnected
}
