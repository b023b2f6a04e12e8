package transport

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"sync"
	"time"
)

const frameRedialInterval = 100 * time.Millisecond

// DialFrames returns a link that connects to a Unix stream socket and exchanges
// Ethernet frames on it, each after its length in four big-endian bytes and
// without FCS. That is the framing of QEMU's "-netdev stream". If the other end
// goes away, the link keeps trying to connect again.
func DialFrames(path string, config FrameConfig) (Link, error) {
	return newFrameLink(config, "connected to Unix socket "+path, func() (frameWire, error) {
		first, err := net.Dial("unix", path)
		if err != nil {
			return nil, fmt.Errorf("%w: start the simulator first, or listen and have it connect", err)
		}
		s := newFrameSocket(config.Logger)
		s.connect = func() (net.Conn, error) { return new(net.Dialer).DialContext(s.ctx, "unix", path) }
		s.adopt(first)
		return s, nil
	})
}

// ListenFrames is like [DialFrames], but creates the socket and serves one
// connection after another. It returns at once; what is sent before the other
// end connects waits for it.
func ListenFrames(path string, config FrameConfig) (Link, error) {
	return newFrameLink(config, "listening on Unix socket "+path, func() (frameWire, error) {
		listener, err := net.Listen("unix", path)
		if err != nil {
			return nil, fmt.Errorf("%w: the path must be short, in a writable folder, and not exist; remove a stale socket", err)
		}
		s := newFrameSocket(config.Logger)
		s.connect, s.listener = listener.Accept, listener
		return s, nil
	})
}

// A frameSocket is a wire that outlives its connections. Its reader makes them.
type frameSocket struct {
	connect  func() (net.Conn, error)
	listener net.Listener // nil if it dials
	log      *slog.Logger
	ctx      context.Context
	cancel   context.CancelFunc
	reader   *bufio.Reader // nil between connections

	mu      sync.Mutex
	changed sync.Cond
	conn    net.Conn
}

func newFrameSocket(log *slog.Logger) *frameSocket {
	s := &frameSocket{log: cmp.Or(log, slog.New(slog.DiscardHandler))}
	s.changed.L = &s.mu
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s
}

// adopt replaces the connection, perhaps with none.
func (s *frameSocket) adopt(conn net.Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conn != nil {
		s.conn.Close()
	}
	if s.conn, s.reader = conn, nil; conn != nil {
		s.reader = bufio.NewReaderSize(conn, 64<<10)
		if s.ctx.Err() != nil {
			conn.Close()
		}
	}
	s.changed.Broadcast()
}

func (s *frameSocket) readFrame(buffer []byte) (int, error) {
	for s.ctx.Err() == nil {
		if s.reader == nil {
			if conn, err := s.connect(); err == nil {
				s.log.Info("frame socket connected")
				s.adopt(conn)
				continue
			}
		} else {
			n, err := readStreamFrame(s.reader, buffer)
			if err == nil || s.ctx.Err() != nil {
				return n, err
			}
			s.log.Info("frame socket disconnected", "reason", err)
			s.adopt(nil)
		}
		select {
		case <-s.ctx.Done():
		case <-time.After(frameRedialInterval):
		}
	}
	return 0, net.ErrClosed
}

func readStreamFrame(r io.Reader, buffer []byte) (int, error) {
	if _, err := io.ReadFull(r, buffer[:4]); err != nil {
		return 0, err
	}
	size := binary.BigEndian.Uint32(buffer)
	if uint64(size) > uint64(len(buffer)) {
		return 0, fmt.Errorf("a frame of %d bytes was announced: each frame must follow its length in four big-endian bytes", size)
	}
	return io.ReadFull(r, buffer[:size])
}

func (s *frameSocket) writeFrame(frame []byte) error {
	s.mu.Lock()
	for s.conn == nil && s.ctx.Err() == nil {
		s.changed.Wait()
	}
	conn := s.conn
	s.mu.Unlock()
	if conn == nil {
		return net.ErrClosed
	}
	_, err := conn.Write(append(binary.BigEndian.AppendUint32(make([]byte, 0, 4+len(frame)), uint32(len(frame))), frame...))
	return err
}

func (s *frameSocket) Close() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cancel()
	s.changed.Broadcast()
	if s.conn != nil {
		s.conn.Close()
	}
	if s.listener != nil {
		if err = s.listener.Close(); errors.Is(err, net.ErrClosed) {
			return nil
		}
	}
	return err
}
