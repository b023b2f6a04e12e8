package transport

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"
)

// The pcap file format, in its nanosecond form.
const (
	pcapMagic   = 0xA1B23C4D
	pcapVersion = 2 | 4<<16
	pcapSnapLen = 1 << 18
	pcapLinkIP  = 101 // packets start at their IPv4 or IPv6 header
)

// Capture wraps a link so that every packet that it sends or receives is
// written to w in pcap format, from its IP header on. Each batch is one Write,
// so the file is whole at any moment. A failed write ends the capture but not
// the traffic, and Close reports it. Close closes the link and leaves w open.
//
// The IP and UDP headers hold all that the link knows of them; the UDP checksum
// is written as zero. On a virtual clock, time starts at the Unix epoch.
func Capture(link Link, w io.Writer) Link {
	l := &capturedLink{Link: link, w: w, epoch: time.Now().Add(-link.Now())}
	if link.Info().Mode == fabricVirtualMode {
		l.epoch = time.Unix(0, 0)
	}
	for _, word := range []uint32{pcapMagic, pcapVersion, 0, 0, pcapSnapLen, pcapLinkIP} {
		l.records = binary.LittleEndian.AppendUint32(l.records, word)
	}
	l.write()
	for _, inner := range link.Queues() {
		l.queues = append(l.queues, &capturedQueue{Queue: inner, link: l})
	}
	return l
}

type capturedLink struct {
	Link
	queues []Queue
	epoch  time.Time

	mu      sync.Mutex
	w       io.Writer
	records []byte // not yet written
	err     error
}

func (l *capturedLink) Queues() []Queue { return l.queues }

func (l *capturedLink) record(d *Datagram) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil {
		return
	}
	at, size := l.epoch.Add(l.Now()), uint32(d.HeaderLen()+len(d.Data))
	for _, word := range [...]uint32{uint32(at.Unix()), uint32(at.Nanosecond()), size, size} {
		l.records = binary.LittleEndian.AppendUint32(l.records, word)
	}
	l.records = append(d.AppendHeaders(l.records, len(d.Data)), d.Data...)
}

func (l *capturedLink) write() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.records) > 0 {
		_, l.err = l.w.Write(l.records)
		l.records = l.records[:0]
	}
}

func (l *capturedLink) Close() error {
	err := l.Link.Close()
	l.write()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil && l.w != nil {
		err = errors.Join(err, fmt.Errorf("the capture is incomplete: %w", l.err))
	}
	l.w, l.err = nil, net.ErrClosed
	return err
}

type capturedQueue struct {
	Queue
	link     *capturedLink
	outgoing Outgoing
	sent     Datagram
}

func (q *capturedQueue) Put(o *Outgoing) {
	q.outgoing, q.sent = *o, Datagram{}
	q.outgoing.Sent = &q.sent
	q.Queue.Put(&q.outgoing)
	q.outgoing = Outgoing{}
	if q.sent.Data != nil {
		q.link.record(&q.sent)
	}
	if o.Sent != nil {
		*o.Sent = q.sent
	}
}

func (q *capturedQueue) Flush() (pending bool, err error) {
	pending, err = q.Queue.Flush()
	q.link.write()
	return pending, err
}

func (q *capturedQueue) Receive() []Datagram {
	batch := q.Queue.Receive()
	for i := range batch {
		q.link.record(&batch[i])
	}
	q.link.write()
	return batch
}
