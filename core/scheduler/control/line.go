package control

import (
	"bufio"
	"errors"
	"fmt"
	"net"

	"github.com/valyala/bytebufferpool"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/transport/seal"
)

const (
	// batchBytes ends a write, so that a long outbox is not copied whole.
	batchBytes = 64 << 10
	// After this many bytes have arrived, they are acknowledged without waiting for a heartbeat.
	acknowledgeBytes = 256 << 10
)

var batches bytebufferpool.Pool

// A line is one connection of a session, with a goroutine for each direction. Its channel's mutex guards it.
type line struct {
	conn  net.Conn
	woken chan struct{} // closed when the line is given up

	sent                uint64 // the number of the next message to write
	unacknowledgedBytes int    // that have arrived
	heartbeatDue        bool
	spent               bool // it has written its farewell, or can write no more
}

func (l *line) wake() {
	if l == nil {
		return
	}
	select {
	case l.woken <- struct{}{}:
	default:
	}
}

func (l *line) beat() {
	if l != nil {
		l.heartbeatDue = true
		l.wake()
	}
}

// greeting opens a new connection of the session.
func (c *Channel) greeting(session uint64) frame {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return frame{kind: greeting, number: session, received: c.confirmed}
}

// attach moves the session to conn, whose other end has that many messages. It closes conn if the session has ended.
func (c *Channel) attach(conn net.Conn, received uint64) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if err := c.acknowledge(received); err != nil {
		c.failLocked(err)
	}
	if c.failure != nil {
		_ = conn.Close()
		return
	}
	c.hangUp()
	c.silence.Store(0)
	l := &line{conn: conn, woken: make(chan struct{}, 1)}
	c.line = l
	l.wake()
	status.Go(c.fail, func() { c.write(l) })
	status.Go(c.fail, func() { c.read(l) })
}

func (c *Channel) hangUp() {
	c.cancelReconnecting()
	if c.line != nil {
		_ = c.line.conn.Close()
		close(c.line.woken)
		c.line = nil
	}
}

// acknowledge takes a count that may be out of date, as a greeting's is if the old connection still worked.
func (c *Channel) acknowledge(received uint64) error {
	if total := c.acknowledged + uint64(c.outbox.Len()); received > total {
		return violation("an acknowledgement of %d messages, of only %d", received, total)
	}
	for ; c.acknowledged < received; c.acknowledged++ {
		c.outbox.pop()
	}
	return nil
}

// write does not report its errors. read meets the same one, but only after the frames that the peer sent before it.
func (c *Channel) write(l *line) {
	for range l.woken {
		batch := batches.Get()
		var last bool
		var err error
		batch.B, last = c.fill(l, batch.B)
		if len(batch.B) > 0 {
			_, err = l.conn.Write(batch.B)
		}
		batches.Put(batch)
		if last || err != nil {
			break
		}
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	l.spent = true
	c.finishIfDone()
}

// fill appends what the line has to write next, and reports whether nothing may follow it.
func (c *Channel) fill(l *line, batch []byte) (filled []byte, last bool) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.line != l {
		return batch, true
	}
	for l.sent = max(l.sent, c.acknowledged); l.sent-c.acknowledged < uint64(c.outbox.Len()); l.sent++ {
		if len(batch) >= batchBytes {
			l.wake()
			return batch, false
		}
		batch = frame{dataFrame, l.sent, c.confirmed, *c.outbox.At(int(l.sent - c.acknowledged))}.appendTo(batch)
	}
	if c.closing {
		return newFarewell(c.farewell).appendTo(batch), true
	}
	if l.heartbeatDue {
		l.heartbeatDue = false
		l.unacknowledgedBytes = 0
		batch = frame{kind: heartbeat, received: c.confirmed}.appendTo(batch)
	}
	return batch, false
}

// activityReader counts any byte as a sign of life, so that a long message on a slow link is not taken for silence.
type activityReader struct {
	conn    net.Conn
	channel *Channel
}

func (r activityReader) Read(into []byte) (int, error) {
	count, err := r.conn.Read(into)
	if count > 0 {
		r.channel.silence.Store(0)
	}
	return count, err
}

func (c *Channel) read(l *line) {
	reader := bufio.NewReader(activityReader{l.conn, c})
	maxBodyBytes := func() int { return min(MaxMessageBytes, int(c.maxIncomingBytes.Load())) }
	for reading := true; reading; {
		f, err := readFrame(reader, maxBodyBytes)
		reading = c.handle(l, f, err)
	}
}

// handle takes the outcome of one read, and reports whether to read on.
func (c *Channel) handle(l *line, f frame, err error) bool {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	switch {
	case c.line != l || c.failure != nil:
		return false
	case err == nil:
		err = c.take(l, f)
	case !errors.Is(err, errProtocol) && !errors.Is(err, seal.ErrAltered):
		c.hangUp()
		if c.reconnect != nil {
			c.startReconnecting()
			return false
		}
		err = errHungUp
	}
	if err != nil {
		c.failLocked(err)
	}
	return err == nil
}

func (c *Channel) take(l *line, f frame) error {
	if err := c.acknowledge(f.received); err != nil {
		return err
	}
	switch {
	case f.kind == greeting || f.kind > farewell:
		return violation("a second greeting")
	case f.kind == farewell:
		c.outbox = queue{} // the peer waits for the answer alone
		c.sealed = true
		c.peerClosed = true
		if !c.leads {
			c.beginClose("")
		}
		return f.farewellError()
	case f.kind == heartbeat || f.number < c.received:
		return nil
	case f.number > c.received:
		return violation("message %d in place of message %d", f.number, c.received)
	}
	noted := c.takeNote != nil && c.takeNote(f.body)
	if limit := int(c.maxIncomingBytes.Load()); !noted && !c.inbox.push(f.body, limit) {
		return fmt.Errorf("it sent over %d bytes of control messages that have yet to be read", limit)
	}
	c.received++
	c.traffic.count(f.body)
	c.receivable.Signal()
	l.unacknowledgedBytes += len(f.body) + queuedOverheadBytes
	if !c.leads {
		c.confirmLocked(c.received)
	}
	return nil
}

// confirm lets the peer forget its first count messages.
func (c *Channel) confirm(count uint64) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.confirmLocked(count)
}

func (c *Channel) confirmLocked(count uint64) {
	c.confirmed = count
	if c.line != nil && c.line.unacknowledgedBytes >= acknowledgeBytes {
		c.line.beat()
	}
}
