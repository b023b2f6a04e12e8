package conformance_test

import (
	"context"
	"fmt"
	"log"

	"github.com/goroce/goroce/bth"
	"github.com/goroce/goroce/conformance"
)

// A case of one's own runs like those of the suite, and can be appended to them.
func Example() {
	overlap := conformance.Case{
		Name:   "mine/overlap",
		Rule:   "Where two WRITEs overlap, the later one stays.",
		Source: "our design notes",
		Run: func(t *conformance.T) {
			t.Connect()
			t.Send(
				conformance.P(bth.RCWriteOnly, 0).To(t.Region.RETH(0, 4)).Data([]byte("aaaa")),
				conformance.P(bth.RCWriteOnly, 1).To(t.Region.RETH(2, 4)).Data([]byte("bbbb")).AckReq())
			t.Expect(conformance.Ack(1))
			t.ExpectMemory(0, []byte("aabbbb"))
		},
	}

	target, err := conformance.Self(conformance.IPv4)
	if err != nil {
		log.Fatal(err)
	}
	defer target.Close()
	report, err := conformance.Run(context.Background(), target, []conformance.Case{overlap}, conformance.Options{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(report.Results[0])
	// Output: pass        mine/overlap
}
