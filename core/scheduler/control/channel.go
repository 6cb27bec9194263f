// Package control connects nodes to their scheduler. Its connections carry no tensor data, so
// heartbeats and barriers never queue behind any.
//
// A session outlives its connections. Each end numbers its messages and keeps them until they are acknowledged.
// When a connection drops, the node dials again and both send what they kept. A number seen before is skipped.
//
// The scheduler's end is a quorum.Voter, and a Service is its shell. Once the scheduler is replicated, several
// processes run a Service, and a session that loses its connection resumes at whichever of them leads.
package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/scheduler/quorum"
)

const (
	// MaxMessageBytes holds what all the members of an elastic group bring to a meeting.
	MaxMessageBytes = 32 << 20
	// MaxQueuedBytes bounds a session's unacknowledged messages, and likewise its unread ones. Going past it ends the session.
	MaxQueuedBytes = 2 * MaxMessageBytes

	// queuedOverheadBytes is what a queue spends on a message besides its text.
	queuedOverheadBytes = 64
	slowestHeartbeat    = 500 * time.Millisecond
	// A connection is suspect after this many heartbeats' intervals of silence. TCP's own retries back off
	// for so long that they could sleep through the end of an outage.
	suspectIntervals = 3
	// closeWait bounds Close, for a peer that does not answer.
	closeWait = time.Second
)

// Slack lengthens the short waits that involve the scheduler, by the time that it may need to get round to every node.
// Without it, a busy second in a large job would have every node dial again, and make the scheduler busier.
func Slack(settings config.Config) time.Duration {
	const perNode = 5 * time.Millisecond
	return min(time.Duration(settings.NumWorkers+settings.NumServers)*perNode, settings.PeerTimeout/3)
}

// electionTimeout is how long a leader may be silent before the voters replace it.
func electionTimeout(peerTimeout, slack time.Duration) time.Duration {
	return max(min(time.Second+slack/2, peerTimeout/3), quorum.ElectionTicks*time.Millisecond)
}

// ErrNoMajority is wrapped by Receive's error when a replicated scheduler is lost.
var ErrNoMajority = errors.New("no majority of its voters has answered")

// ErrDropped is wrapped by Receive's error when the scheduler has given up on this node. The rest says why.
var ErrDropped = errors.New("the job has dropped this process")

var errHungUp = errors.New("its process ended or closed the connection")

// A reconnector runs while a session lacks a working connection, until ctx ends. Its error ends the session.
// hungUp is false if the connection is only silent.
type reconnector func(ctx context.Context, c *Channel, hungUp bool) error

// queue holds encoded messages, oldest first.
type queue struct {
	fifo.Queue[[]byte]
	bytes int
}

func (q *queue) push(body []byte, limit int) bool {
	cost := len(body) + queuedOverheadBytes
	if q.bytes+cost > limit {
		return false
	}
	q.Push(body)
	q.bytes += cost
	return true
}

func (q *queue) pop() []byte {
	body := q.Pop()
	q.bytes -= len(body) + queuedOverheadBytes
	return body
}

// end is what differs between a node's end of a session and the scheduler's.
type end struct {
	reconnect reconnector // nil if the connection cannot be made again
	// leads is set at the scheduler's end. That acknowledges a message, and answers a farewell, only once it is committed.
	leads bool
	// voters and takeNote are set at a node's end. takeNote runs under the mutex, and reports whether the message was
	// one that Receive need not see.
	voters   *directory
	takeNote func(body []byte) bool
}

// Channel is one end of an authenticated session. It delivers each message once and in order, across
// dropped connections. Both ends send heartbeats. It is safe for concurrent use.
type Channel struct {
	peerTimeout, interval, slack time.Duration
	end
	// silence counts intervals instead of reading the clock, so a process that was itself suspended
	// does not blame its peer on waking.
	silence atomic.Int64
	// maxIncomingBytes bounds the inbox.
	maxIncomingBytes atomic.Int64

	mutex            sync.Mutex
	receivable       sync.Cond
	line             *line // nil between connections
	stopReconnecting func()

	outbox       queue
	acknowledged uint64 // the number of the outbox's first message
	inbox        queue
	received     uint64
	confirmed    uint64 // how many of those the peer may forget
	traffic      Traffic

	failure    error  // why nothing more will arrive
	sealed     bool   // Send queues nothing more
	closing    bool   // a farewell follows the outbox
	farewell   string // its body
	peerClosed bool   // the peer's farewell has come
	closed     chan struct{}
}

// Traffic counts a session's messages both ways, and their bytes. Heartbeats are not messages.
type Traffic struct{ Messages, Bytes int }

func (t *Traffic) count(body []byte) {
	t.Messages++
	t.Bytes += len(body)
}

// Traffic is what the session has carried so far.
func (c *Channel) Traffic() Traffic {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.traffic
}

// newChannel starts a session with no connection. The caller attaches one.
func newChannel(settings config.Config, own end) *Channel {
	peerTimeout := settings.PeerTimeout
	c := &Channel{
		peerTimeout: peerTimeout, interval: max(min(slowestHeartbeat, peerTimeout/4), time.Millisecond),
		slack: Slack(settings), end: own, closed: make(chan struct{}),
	}
	c.receivable.L = &c.mutex
	c.maxIncomingBytes.Store(MaxQueuedBytes)
	status.Go(c.fail, c.runTicker)
	return c
}

// Send queues a message. It never blocks.
func (c *Channel) Send(message scheduler.Message) { c.sendEncoded(encode(message)) }

func encode(message scheduler.Message) []byte {
	encoded, _ := json.Marshal(message) // a Message is plain data
	return encoded
}

// sendEncoded only reads the message, so channels may share it.
func (c *Channel) sendEncoded(encoded []byte) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.sealed {
		return
	}
	c.traffic.count(encoded)
	if !c.outbox.push(encoded, MaxQueuedBytes) {
		c.sealed = true // or a smaller message could follow the gap
		c.failLocked(fmt.Errorf("it left over %d bytes of control messages unread", MaxQueuedBytes))
	}
	c.line.wake()
}

// Receive blocks for the next message. Its error completes "rank 1 was lost: ...".
func (c *Channel) Receive() (message scheduler.Message, err error) {
	body, err := c.next()
	if err != nil {
		return message, err
	}
	if err := json.Unmarshal(body, &message); err != nil {
		return message, fmt.Errorf("it sent a malformed control message: %w", err)
	}
	return message, nil
}

func (c *Channel) next() ([]byte, error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for c.inbox.Len() == 0 {
		if c.failure != nil {
			return nil, c.failure
		}
		if c.closing {
			return nil, errHungUp
		}
		c.receivable.Wait()
	}
	return c.inbox.pop(), nil
}

// Close sends what is queued and a farewell, and waits up to a second and the slack for the peer's.
func (c *Channel) Close() { c.dismiss("") }

// dismiss closes the channel, and tells the peer why it was dropped unless cause is empty.
func (c *Channel) dismiss(cause string) {
	c.mutex.Lock()
	c.beginClose(cause)
	c.mutex.Unlock()
	select {
	case <-c.closed:
	case <-time.After(closeWait + c.slack):
		c.mutex.Lock()
		defer c.mutex.Unlock()
		c.hangUp()
		c.failLocked(errHungUp)
	}
}

// abandon ends this end of the session without a word, so that the peer resumes it elsewhere.
func (c *Channel) abandon() {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.hangUp()
	c.beginClose("")
	c.failLocked(errHungUp)
}

// inherit continues a session that another voter had, and begins to wait for its node.
func (c *Channel) inherit(from quorum.Inherited, silent time.Duration) {
	for _, body := range from.Outbox {
		c.sendEncoded(body)
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.received = from.Received
	c.confirmed = from.Received
	c.acknowledged = from.Acknowledged
	c.silence.Store(int64(silent / c.interval))
	c.startReconnecting()
}

// progress returns how many messages the peer has acknowledged, and whether the session has failed.
func (c *Channel) progress() (acknowledged uint64, failed bool) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.acknowledged, c.failure != nil
}

func (c *Channel) beginClose(cause string) {
	if c.closing {
		return
	}
	c.sealed = true
	c.closing = true
	if !c.peerClosed {
		c.farewell = cause
	}
	c.receivable.Broadcast()
	c.line.wake()
	c.finishIfDone()
}

// finishIfDone ends a closing session once there is no answer to wait for, and nothing more can be written.
func (c *Channel) finishIfDone() {
	if c.closing && c.failure != nil && (c.line == nil || c.line.spent) && !c.finished() {
		c.hangUp()
		c.outbox = queue{}
		close(c.closed)
	}
}

func (c *Channel) finished() bool {
	select {
	case <-c.closed:
		return true
	default:
		return false
	}
}

// fail stops taking the peer's messages. The connection stays until Close, which can still tell the peer why.
func (c *Channel) fail(cause error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.failLocked(cause)
}

func (c *Channel) failLocked(cause error) {
	if c.failure == nil {
		c.failure = cause
	}
	c.cancelReconnecting()
	c.receivable.Broadcast()
	c.finishIfDone()
}

func (c *Channel) runTicker() {
	ticker := time.NewTicker(c.interval)
	defer ticker.Stop()
	for {
		select {
		case <-c.closed:
			return
		case <-ticker.C:
			c.tick()
		}
	}
}

func (c *Channel) tick() {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	// The first interval of a silence may be partial, and the peer need not speak in the second.
	intervals := c.silence.Add(1)
	switch silent, replicated := time.Duration(intervals-2)*c.interval, c.voters.replicated(); {
	case replicated && silent >= c.peerTimeout+electionTimeout(c.peerTimeout, c.slack):
		c.failLocked(fmt.Errorf("%w for %v (GRADWIRE_PEER_TIMEOUT), so either this process is cut off or they are; "+
			"only a side with a majority goes on", ErrNoMajority, c.peerTimeout))
	case !replicated && silent >= c.peerTimeout:
		c.failLocked(fmt.Errorf("it was silent for %v (GRADWIRE_PEER_TIMEOUT), so it is frozen or cut off", c.peerTimeout))
	case intervals >= suspectIntervals+int64(c.slack/c.interval):
		c.startReconnecting()
	case c.line != nil:
		c.cancelReconnecting()
	}
	c.line.beat()
}

func (c *Channel) startReconnecting() {
	if c.reconnect == nil || c.stopReconnecting != nil || c.failure != nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	c.stopReconnecting = cancel
	hungUp := c.line == nil
	status.Go(c.fail, func() {
		err := c.reconnect(ctx, c, hungUp)
		c.mutex.Lock()
		defer c.mutex.Unlock()
		if err != nil && ctx.Err() == nil {
			c.failLocked(err)
		}
	})
}

func (c *Channel) cancelReconnecting() {
	if c.stopReconnecting != nil {
		c.stopReconnecting()
		c.stopReconnecting = nil
	}
}
