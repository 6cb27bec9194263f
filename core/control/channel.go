// Package control connects nodes to their scheduler. Its connections carry no tensor data, so
// heartbeats and barriers never queue behind any.
package control

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"github.com/valyala/bytebufferpool"

	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/core/status"
)

// MaxMessageBytes holds the roster of the largest job.
const MaxMessageBytes = 32 << 20

// A message is its length in 4 bytes, then JSON. One of length 0 is a heartbeat.
const lengthBytes = 4

var (
	messageBytes bytebufferpool.Pool
	errHungUp    = errors.New("its process ended or closed the connection")
)

// Channel is an authenticated control connection. Both ends send heartbeats.
type Channel struct {
	conn                  net.Conn
	reader                *bufio.Reader
	peerTimeout, interval time.Duration

	mutex   sync.Mutex
	outbox  *bytebufferpool.ByteBuffer // nil when empty
	closing bool
	wake    chan struct{}
	closed  chan struct{}
}

func newChannel(conn net.Conn, peerTimeout time.Duration) *Channel {
	c := &Channel{
		conn: conn, peerTimeout: peerTimeout, interval: max(min(time.Second, peerTimeout/4), time.Millisecond),
		wake: make(chan struct{}, 1), closed: make(chan struct{}),
	}
	c.reader = bufio.NewReader(patientReader{c})
	status.Go(func(error) {}, c.write) // its deferred close reports a panic to the reader
	return c
}

// Send queues a message. It never blocks.
func (c *Channel) Send(message cluster.Message) {
	encoded, _ := json.Marshal(message) // a Message is plain data
	c.mutex.Lock()
	if !c.closing {
		if c.outbox == nil {
			c.outbox = messageBytes.Get()
		}
		c.outbox.B = append(binary.LittleEndian.AppendUint32(c.outbox.B, uint32(len(encoded))), encoded...)
	}
	c.mutex.Unlock()
	c.signal()
}

func (c *Channel) signal() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// Close sends what is queued, if the peer takes it within a heartbeat's interval, and then closes.
func (c *Channel) Close() {
	c.mutex.Lock()
	c.closing = true
	c.mutex.Unlock()
	_ = c.conn.SetWriteDeadline(time.Now().Add(c.interval))
	c.signal()
	<-c.closed
}

// write ignores errors: Receive meets the same one, after the messages that the peer sent before it.
func (c *Channel) write() {
	defer close(c.closed)
	defer c.conn.Close()
	heartbeat := time.NewTicker(c.interval)
	defer heartbeat.Stop()
	for closing := false; !closing; {
		select {
		case <-heartbeat.C:
			_, _ = c.conn.Write(make([]byte, lengthBytes))
		case <-c.wake:
		}
		c.mutex.Lock()
		batch := c.outbox
		c.outbox, closing = nil, c.closing
		c.mutex.Unlock()
		if batch != nil {
			_, _ = c.conn.Write(batch.B)
			messageBytes.Put(batch)
		}
	}
}

// Receive blocks for the next message. Its error completes "rank 1 was lost: ...".
func (c *Channel) Receive() (message cluster.Message, err error) {
	var length uint32
	for length == 0 {
		if err := binary.Read(c.reader, binary.LittleEndian, &length); err != nil {
			return message, err
		}
	}
	if length > MaxMessageBytes {
		return message, fmt.Errorf("it sent a control message of %d bytes, over the limit of %d", length, MaxMessageBytes)
	}
	// The buffer grows as bytes arrive, not by what the length claims.
	encoded := messageBytes.Get()
	defer messageBytes.Put(encoded)
	if _, err := encoded.ReadFrom(io.LimitReader(c.reader, int64(length))); err != nil {
		return message, err
	}
	if err := json.Unmarshal(encoded.B, &message); err != nil {
		return message, fmt.Errorf("it sent a malformed control message: %w", err)
	}
	return message, nil
}

// patientReader counts silent intervals instead of reading the clock, so a process
// that was itself suspended does not blame its peer on waking.
type patientReader struct{ *Channel }

func (r patientReader) Read(into []byte) (int, error) {
	for silence := time.Duration(0); silence < r.peerTimeout; silence += r.interval {
		_ = r.conn.SetReadDeadline(time.Now().Add(r.interval))
		count, err := r.conn.Read(into)
		if count > 0 {
			return count, nil
		}
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return 0, errHungUp
		}
	}
	return 0, fmt.Errorf("it was silent for %v (GRADWIRE_PEER_TIMEOUT), so it is frozen or cut off", r.peerTimeout)
}
