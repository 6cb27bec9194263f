package node

import (
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/base/signals"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/observe/trace"
)

// slowAfter is how long a wait lasts before a warning names who is awaited, and the time between warnings.
const slowAfter = 60 * time.Second

// Waitable is work that completes exactly once. Any thread may call its methods, without the lock.
type Waitable interface {
	// Wait blocks for up to timeout, which may be loop.Forever, and reports whether the work has completed.
	Wait(timeout time.Duration) bool
	// Result is the outcome of work that has completed.
	Result() error
	// Cancel completes pending work with status.Cancelled.
	Cancel()
	// Watch calls completed, which must not block, once the work has completed.
	Watch(completed func())
}

// Operation is what a request is doing. Its methods run under the lock.
type Operation interface {
	// Describe names it, as in `pull of key "w"`.
	Describe() string
	// Awaited lists the nodes that it waits for, as last known, and may ask again for the next time.
	Awaited() []int
}

// Withdrawable is an Operation that may be able to end without failing its customer.
type Withdrawable interface {
	// Withdraw reports whether the operation has let go of the caller's memory, and no peer will miss it.
	Withdraw() bool
}

// Request is a customer's call. Operations embed it.
type Request struct {
	// Aside, if set within the Do that begins the request, keeps AfterEarlier from waiting for this request.
	Aside bool
	// Span is the request in the node's timeline, from Begin to Complete.
	Span *trace.Span

	customer       *Customer
	operation      Operation
	event          loop.Event
	err            error
	observed       atomic.Bool
	awaited        atomic.Bool // some thread has waited for it, or polled it
	watchers       []func()
	small, batched bool

	begun          time.Time
	older, younger *Request // among the customer's pending requests
	whenOldest     func()
}

// Begin makes a request pending. It needs the lock.
func (c *Customer) Begin(request *Request, operation Operation) {
	request.customer = c
	request.operation = operation
	request.begun = c.Node.Now()
	request.Span = c.Node.Trace.Call(c.Label, operation)
	request.older = c.youngest
	if c.youngest != nil {
		c.youngest.younger = request
	} else {
		c.oldest = request
	}
	c.youngest = request
	c.Node.activity.requestBegun(request)
}

// Idle reports whether no request is pending. It needs the lock.
func (c *Customer) Idle() bool { return c.oldest == nil }

// Small says, within the Do that begins it, that the request moves few bytes. If it is one of
// a burst that the caller is not waiting for, it may then be sent with the next ones.
func (r *Request) Small() {
	const burst = 16
	if r.Completed() {
		return
	}
	node := r.customer.Node
	r.small = true
	node.smallPending++
	if node.smallPending >= burst || node.smallPending > 1 && node.Loop.InBurst() {
		r.batched = true
		node.Loop.Batch()
	}
}

// Mutual says, within the Do that begins it, that the nodes which the request needs wait for this one too.
func (r *Request) Mutual() { r.event.Mutual = true }

// AfterEarlier runs next once every request begun before this one has completed. It needs the lock.
func (r *Request) AfterEarlier(next func()) {
	if r.customer.oldestInLine() == r {
		next()
		return
	}
	r.whenOldest = next
}

// Completed needs no lock.
func (r *Request) Completed() bool { return r.event.Happened() }

// Complete ends the request, unless it has ended. It needs the lock, and the caller's memory must be free.
func (r *Request) Complete(err error) {
	if r.Completed() {
		return
	}
	c := r.customer
	r.Span.End(err)
	wasFirst := !r.Aside && c.oldestInLine() == r
	if r.older != nil {
		r.older.younger = r.younger
	} else {
		c.oldest = r.younger
	}
	if r.younger != nil {
		r.younger.older = r.older
	} else {
		c.youngest = r.older
	}
	r.older, r.younger = nil, nil
	r.err = err
	c.Node.activity.requestEnded()
	if r.small {
		c.Node.smallPending--
	}
	if wasFirst {
		c.promoteOldest()
	}
	if err != nil && status.CodeOf(err) != status.Cancelled {
		c.failedRequests = append(slices.DeleteFunc(c.failedRequests, func(failed *Request) bool {
			return failed.observed.Load() || failed.err == err //nolint:errorlint // the same failure, not a like one
		}), r)
	}
	c.Node.Loop.Trigger(&r.event)
	for _, completed := range r.watchers {
		completed()
	}
}

func (c *Customer) oldestInLine() *Request {
	oldest := c.oldest
	for oldest != nil && oldest.Aside {
		oldest = oldest.younger
	}
	return oldest
}

func (c *Customer) promoteOldest() {
	if oldest := c.oldestInLine(); oldest != nil && oldest.whenOldest != nil {
		c.Node.Loop.Defer(func() {
			if !oldest.Completed() && !c.abandoned {
				oldest.whenOldest()
			}
		})
	}
}

// Wait implements Waitable.
func (r *Request) Wait(timeout time.Duration) bool {
	if !r.Completed() {
		r.awaited.Store(true)
	}
	if timeout == 0 {
		return r.Completed()
	}
	if simulator := r.customer.Node.simulator; simulator != nil {
		simulator.Await(r)
		return true
	}
	return signals.Wait(timeout, func(limit time.Duration) bool { return r.customer.Node.Loop.Wait(&r.event, limit) })
}

// Result implements Waitable.
func (r *Request) Result() error {
	if r.err != nil {
		r.observed.Store(true)
		r.customer.lastReported.Store(&r.err)
	}
	return r.err
}

// Cancel implements Waitable.
func (r *Request) Cancel() {
	r.customer.Node.Loop.Do(func() {
		if r.Completed() {
			return
		}
		cancelled := status.Errorf(status.Cancelled, "%s was cancelled", r.operation.Describe())
		if operation, ok := r.operation.(Withdrawable); ok && operation.Withdraw() {
			r.Complete(cancelled)
			return
		}
		r.customer.Fail(fmt.Errorf("%s has failed: %w", r.customer.Label, cancelled))
	})
}

// Watch implements Waitable.
func (r *Request) Watch(completed func()) {
	l := r.customer.Node.Loop
	l.Do(func() {
		if r.Completed() {
			completed()
			return
		}
		r.watchers = append(r.watchers, completed)
		if r.batched {
			l.Batch()
		} else {
			l.Wake()
		}
	})
}

// Then hands the request's outcome to next, under the lock, in place of the caller. It needs the lock.
func (r *Request) Then(next func(error)) {
	take := func() {
		r.observed.Store(true)
		next(r.err)
	}
	if r.Completed() {
		take()
		return
	}
	r.watchers = append(r.watchers, take)
}

// Renew starts the request's deadline anew, since what it waits for has made progress. It needs the lock.
func (r *Request) Renew() { r.begun = r.customer.Node.Now() }

// Operation is what the request is doing.
func (r *Request) Operation() Operation { return r.operation }

// SetTimeout moves every request's deadline, pending ones' too. It takes the lock itself.
func (c *Customer) SetTimeout(timeout time.Duration) {
	c.Node.Loop.Do(func() { c.timeout = timeout })
}

// PostponeClose starts the deadline of a close anew, since what it waits for has made progress. It needs the lock.
func (c *Customer) PostponeClose() {
	if c.closing != nil {
		c.closing.begun = c.Node.Now()
	}
}

// Timeout is how long a request may wait for live peers. It takes the lock itself.
func (c *Customer) Timeout() (timeout time.Duration) {
	c.Node.Loop.Do(func() { timeout = c.timeout })
	return timeout
}

// tick holds the oldest request to its deadline. The others are younger, and fail with it.
func (c *Customer) tick(now time.Time) {
	oldest := c.oldest
	if oldest == nil || c.Node.Roster == nil {
		return
	}
	age := now.Sub(oldest.begun)
	// Asking who is awaited takes a round trip, so it starts some ticks before the answer is needed.
	const lead = 4 * tickInterval
	warningDue := min(age, now.Sub(c.warned)) - slowAfter
	if age < c.timeout-lead && warningDue < -lead {
		return
	}
	awaited := c.Node.Roster.Names(oldest.operation.Awaited())
	if awaited == "" {
		awaited = "its peers"
	}
	switch {
	case age >= c.timeout+tickInterval:
		c.Fail(status.Errorf(status.Timeout, "%s in %s timed out after %v, waiting for %s; "+
			"check that every worker makes the same calls, or raise the timeout (GRADWIRE_TIMEOUT)",
			oldest.operation.Describe(), c.Label, c.timeout, awaited))
	case warningDue >= 0:
		c.warned = now
		c.Node.Log.Warn("still waiting", "call", oldest.operation.Describe(), "in", c.Label,
			"awaiting", awaited, "seconds", int(age.Seconds()))
	}
}
