package node

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/scheduler"
)

// Options describe a customer.
type Options struct {
	// ID is config.Unset to take the node's next. It is ignored if there is a Name.
	ID int64
	// Name identifies a group in a space apart from IDs.
	Name string
	// Ranks are the members, in order. Empty means every worker.
	Ranks []int
	// Settings are what members must agree on, in words.
	Settings string
	// Keyed says that the group has keys, which its members serve if there are no dedicated servers.
	Keyed bool
	// Elastic makes it outlive other members, and gives it the ranks that the job may grow to.
	Elastic bool
	Timeout time.Duration
}

// Attachment is one protocol's state for one customer. Its methods run under the lock.
type Attachment interface {
	// Flush sends what must survive a close, and then calls done, unless it is abandoned first.
	Flush(done func())
	// Abandon makes the attachment read and write the caller's memory no more, and complete no request.
	Abandon()
	// Unreported returns, once, a failure that no call has returned.
	Unreported() error
}

// Customer is a node's place in one group. Methods need the lock unless they say otherwise.
// The exported fields do not change once Opened has succeeded.
type Customer struct {
	Node    *Node
	ID      int64
	Label   string
	Elastic bool
	// Group identifies the group in frames.
	Group uint64
	// Members and Servers are node IDs. A replicated group's map overrides Servers. Rank is this node's position among the members.
	Members, Servers []int
	Rank             int
	// Opened completes when the job has formed, and the group has its map if it is to have one.
	Opened Request
	// Collectives counts those that it has finished, and so does change. The other members hear it when it leaves.
	Collectives uint32
	// EndedSteps changes too. The scheduler hears it when this member leaves, so that no replacement repeats one of them.
	EndedSteps uint32

	timeout     time.Duration
	settings    string
	attachments []Attachment
	keyed       bool
	awaitsMap   bool // until the scheduler has said whether the group has one
	replicated  bool
	reductions  int             // that are running on the dedicated servers
	stall       scheduler.Stall // as the scheduler last heard

	oldest, youngest *Request
	warned           time.Time
	meetings         map[string][]*Meeting // that have arrived, by name
	reservation      *Reservation
	failedRequests   []*Request
	lastReported     atomic.Pointer[error]

	refusal   error // of new requests
	failure   error
	damage    error // that it has done to the group's keys
	abandoned bool
	closing   *Request
	announced bool // to the scheduler, which is then owed a Leave
}

// plainOperation has only a description, and waits for nobody in particular.
type plainOperation string

func (o plainOperation) Describe() string { return string(o) }
func (plainOperation) Awaited() []int     { return nil }

// Attach adds an attachment.
func (c *Customer) Attach(attachment Attachment) { c.attachments = append(c.attachments, attachment) }

// Usable is nil if the customer takes requests.
func (c *Customer) Usable() error {
	switch {
	case c.closing != nil:
		return status.Errorf(status.Argument, "%s is closed", c.Label)
	case c.refusal != nil:
		c.lastReported.Store(&c.refusal)
		return c.refusal
	case !c.Opened.Completed():
		return status.Errorf(status.Argument, "%s is still joining its job; wait for the request of gw_store_open", c.Label)
	}
	return nil
}

// Failure is nil unless the customer has failed.
func (c *Customer) Failure() error { return c.failure }

// Departure is Node.Departure for the member at a position.
func (c *Customer) Departure(member int) error { return c.Node.Departure(c.Group, c.Members[member]) }

// FinishedBy is the Collectives of a member that has departed. It is 0 if the member did not leave in good order.
func (c *Customer) FinishedBy(member int) uint32 {
	if left, ok := errors.AsType[*departure](c.Departure(member)); ok {
		return left.collectives
	}
	return 0
}

// Peer is loop 0 of the member at a position.
func (c *Customer) Peer(member int) *loop.Peer { return c.Node.Loop.Peer(c.Members[member]) }

// Stranded fails the customer because an operation needs a member that has departed.
func (c *Customer) Stranded(operation Operation, departure error) {
	c.Fail(fmt.Errorf("%s cannot complete: %w", operation.Describe(), departure))
}

// Fail fails the customer and its pending requests, and tells its peers why. The first cause stands.
func (c *Customer) Fail(cause error) {
	if c.failure != nil {
		return
	}
	c.refusal = cmp.Or(c.refusal, cause)
	c.failure = c.refusal
	c.Node.Loop.Defer(func() { c.abandon(c.failure) })
}

// ReportDamage has the scheduler fail the other members when this one leaves. The first cause stands.
func (c *Customer) ReportDamage(cause error) { c.damage = cmp.Or(c.damage, cause) }

// abandon takes the caller's memory back from the attachments and the links, and only then completes the requests.
func (c *Customer) abandon(outcome error) {
	first := !c.abandoned
	c.abandoned = true
	if first {
		for _, attachment := range c.attachments {
			attachment.Abandon()
		}
		c.Node.Loop.Reclaim()
	}
	// One request's end may end others, so each turn starts from the oldest.
	for {
		request := c.oldest
		if request != nil && request == c.closing {
			request = request.younger
		}
		if request == nil {
			break
		}
		request.Complete(outcome)
	}
	if c.closing != nil && (c.failure != nil || c.Node.Roster == nil) {
		c.completeClose()
	}
	if first && c.Node.Roster != nil {
		c.leave()
	}
}

// leave fences the links first, so that a peer who hears of it has handled all that this customer sent.
func (c *Customer) leave() {
	n := c.Node
	peers := c.contacted(slices.Concat(c.Members, c.Servers))
	done := func() {
		if c.announced {
			n.channel.Send(scheduler.Message{
				Kind: scheduler.Leave, Group: c.Group, Step: c.Collectives, Ended: c.EndedSteps, Failure: status.From(c.failure), Damage: status.From(c.damage),
			})
		}
		c.announced = false
		if c.closing != nil {
			c.completeClose()
		}
	}
	loop.Fence(peers, func() {
		if slices.ContainsFunc(peers, (*loop.Peer).Broken) {
			loop.Fence(peers, done) // for what the attachments have told the other peers of that break
		} else {
			done()
		}
	})
}

// contacted adds to among every dedicated server, if any of them may hold the group's copies.
func (c *Customer) contacted(among []int) []*loop.Peer {
	return slices.DeleteFunc(c.Node.Loop.Contacted(), func(peer *loop.Peer) bool {
		return !slices.Contains(among, peer.ID) && (!c.replicated || peer.ID < c.Node.Roster.Workers)
	})
}

// Close flushes the customer and leaves its group. It takes the lock itself, and may be called again.
func (c *Customer) Close() *Request {
	c.Node.Loop.Do(c.beginClose)
	return c.closing
}

func (c *Customer) beginClose() {
	if c.closing != nil {
		return
	}
	c.closing = new(Request)
	c.Begin(c.closing, plainOperation("close"))
	if c.abandoned {
		c.completeClose()
		return
	}
	remaining := len(c.attachments) + 1
	flushed := func() {
		remaining--
		if remaining == 0 {
			cancelled := status.Errorf(status.Cancelled, "%s was closed before the call completed", c.Label)
			c.Node.Loop.Defer(func() { c.abandon(cmp.Or(c.failure, cancelled)) })
		}
	}
	for _, attachment := range c.attachments {
		attachment.Flush(flushed)
	}
	flushed()
}

// completeClose may run twice: a failed customer's close does not wait for its fence, which a frozen peer would hold up.
func (c *Customer) completeClose() {
	if !c.closing.Completed() {
		outcome := c.unreported()
		if c.flushFailed() {
			outcome = cmp.Or(outcome, c.failure)
		}
		c.closing.Complete(outcome)
	}
	if c.Node.Roster != nil && !c.announced {
		delete(c.Node.customers, c.Group)
	}
	c.Node.finishIfEmpty()
}

// flushFailed reports whether the close itself ran out of time.
func (c *Customer) flushFailed() bool {
	return status.CodeOf(c.failure) == status.Timeout && c.Node.Now().Sub(c.closing.begun) >= c.timeout
}

// unreported returns, once, a failure that the caller has not been told of.
func (c *Customer) unreported() error {
	failure := c.UnobservedFailure()
	for _, attachment := range c.attachments {
		failure = cmp.Or(failure, attachment.Unreported())
	}
	return failure
}

// UnobservedFailure returns, once, that of a request whose result nobody has asked for.
func (c *Customer) UnobservedFailure() (failure error) {
	reported := c.lastReported.Load()
	for _, request := range c.failedRequests {
		if !request.observed.Swap(true) && (reported == nil || *reported != request.err) { //nolint:errorlint // the same failure
			failure = cmp.Or(failure, request.err)
		}
	}
	c.failedRequests = nil
	return failure
}
