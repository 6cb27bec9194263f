package kvstore

import (
	"cmp"
	"fmt"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/trace"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/round"
	"github.com/gradwire/gradwire/kvstore/rows"
	"github.com/gradwire/gradwire/kvstore/table"
)

type verb string

const (
	verbInit      verb = "init"
	verbPush      verb = "push"
	verbPull      verb = "pull"
	verbPushPull  verb = "pushpull"
	verbPushRows  verb = "row_sparse_push"
	verbPullRows  verb = "row_sparse_pull"
	verbAllReduce verb = "exchange"
)

func (v verb) pushes() bool {
	return v == verbPush || v == verbPushPull || v == verbPushRows || v == verbAllReduce
}
func (v verb) pulls() bool {
	return v == verbPull || v == verbPushPull || v == verbPullRows || v == verbAllReduce
}
func (v verb) byRows() bool { return v == verbPushRows || v == verbPullRows }

// call is one request on any number of keys.
type call struct {
	core.Request
	store    *Store
	verb     verb
	priority int32
	accesses []access
	barriers uint64 // that began before it
	step     uint32
	table    *table.Spec     // of an init of one
	ids      []tensor.Tensor // by key, of a call by rows
	// These two are an all-reduce's.
	codec *compress.Settings
	op    reduce.Op

	// unsent counts the accesses that wait for a layout, and the frames that the links have yet to give back.
	unsent int
	// unanswered counts the chunks that have yet to come, and the asynchronous pushes that have yet to be applied.
	unanswered int
	// Its places in the store's tallies, or nil.
	sending, writing, pulling *batch
	failure                   error
	release                   func() // Release, bound once
}

// access is a call's use of one key.
type access struct {
	call *call
	key  *entry
	// spec is that of the values, which may not be the key's.
	spec         tensor.Spec
	table        *table.Spec
	values, outs []tensor.Tensor
	// In a call by rows, each of the values or outs has its ids.
	ids      []tensor.Tensor
	rows     *rows.Selection
	settings *optim.Settings
	codec    *compress.Settings
	nonce    uint64
	// round is the one pushed to. bound is the first that a pull does not wait for.
	round, bound round.Round
	// forfeit, if set, goes to the servers in place of the values.
	forfeit error
	// void discards the answer to the pull.
	void bool
	span *trace.Span
}

// gather checks the arguments, and changes nothing unless all are good.
func (c *call) gather(keys []Key, values, outs []tensor.Tensor) error {
	s := c.store
	if err := s.checkKeyed(); err != nil {
		return err
	}
	for _, key := range keys {
		if err := key.check(); err != nil {
			return err
		}
	}
	if c.verb == verbInit {
		if err := s.checkRoomFor(keys); err != nil {
			return err
		}
	}
	c.accesses = make([]access, 0, len(keys))
	defer func() {
		for i := range c.accesses {
			c.accesses[i].key.gathering = nil
		}
	}()
	for i, key := range keys {
		known, err := s.entry(key)
		if err != nil && c.verb != verbInit {
			return err
		}
		if err != nil {
			known = s.addEntry(key, values[i].Spec, c.table)
		}
		if c.verb.pushes() {
			if err := known.checkOptimizable(known.settings); err != nil {
				return err
			}
		}
		if c.verb.byRows() {
			err = c.includeRows(known, one(c.ids, i), one(values, i), one(outs, i))
		} else if err = c.include(known, one(values, i), one(outs, i)); err == nil && c.verb.pushes() {
			err = known.gathering.chooseCodec(key)
		}
		if err != nil {
			return err
		}
	}
	for i := 0; c.verb.byRows() && i < len(c.accesses); i++ {
		if err := c.accesses[i].selectRows(); err != nil {
			return err
		}
	}
	return nil
}

// one has no spare capacity, so appending to it copies.
func one(tensors []tensor.Tensor, i int) []tensor.Tensor {
	if tensors == nil {
		return nil
	}
	return tensors[i : i+1 : i+1]
}

func (c *call) include(key *entry, value, out []tensor.Tensor) error {
	if key.table != nil && c.verb != verbInit {
		return status.Errorf(status.Argument, "key %s is a table, which has no whole value to %s; use row_sparse_push and row_sparse_pull", key.name, c.verb)
	}
	a := key.gathering
	switch {
	case a == nil:
		c.accesses = append(c.accesses, access{call: c, key: key, spec: key.spec, table: c.table, values: value, outs: out, settings: key.settings})
		a = &c.accesses[len(c.accesses)-1]
		if key.gathering = a; value != nil && !value[0].Equal(key.spec) {
			a.spec = tensor.Spec{DType: value[0].DType, Shape: append([]int64(nil), value[0].Shape...)}
		}
	case c.verb == verbInit:
		return nil
	case value != nil && !value[0].Equal(a.spec):
		return status.Errorf(status.Argument, "key %s has values of %v and of %v in one call; they are summed, so they must be alike",
			key.name, a.spec, value[0].Spec)
	default:
		a.values, a.outs = append(a.values, value...), append(a.outs, out...)
	}
	// An output that is like values of the wrong shape is part of that mismatch, which peers must hear of.
	if out != nil && !out[0].Equal(key.spec) && !out[0].Equal(a.spec) {
		return status.Errorf(status.Argument, "out for key %s is %v, but the key holds %v", key.name, out[0].Spec, key.spec)
	}
	return nil
}

func (c *call) start() {
	s := c.store
	s.Begin(&c.Request, c)
	if c.sending = s.sending.join(); c.verb.pushes() || c.verb == verbInit && s.Rank == 0 {
		c.writing = s.writing.join()
	}
	if c.verb.pulls() {
		c.pulling = s.pulling.join()
	}
	c.unsent = 1 + len(c.accesses)
	for i := range c.accesses {
		a := &c.accesses[i]
		if a.beginSpan(); a.key.layout == nil {
			a.key.backlog = append(a.key.backlog, a)
		} else {
			a.start()
		}
	}
	c.Release()
}

// start queues an access whose key has a layout.
func (a *access) start() {
	c, key := a.call, a.key
	defer c.Release()
	if c.verb == verbInit {
		if !a.fits() {
			a.fail(a.mismatch("called init again with"))
		}
		return
	}
	if key.async() && !a.fits() {
		a.fail(a.mismatch("pushed")) // no round waits for it
		return
	}
	a.round = key.upcoming(c.step)
	if a.bound = a.round; a.values != nil {
		a.bound, key.next = a.round.Next(), a.round.Next()
		key.carried.count(a.round.Step)
	}
	if key.faults != nil {
		a.fail(key.faults.report(a.bound))
	}
	if !a.fits() {
		a.forfeitRound("pushed")
	} else if a.rows != nil {
		a.rows.Split(len(key.channels), key.partOf)
	} else if a.codec != nil {
		a.nonce = key.nonce()
	}
	a.enqueue()
}

func (a *access) fail(failure error) {
	if failure != nil {
		a.call.failure, a.void = cmp.Or(a.call.failure, failure), true
	}
}

// forfeitRound spends the access's round on telling the other members, who would otherwise wait for it.
func (a *access) forfeitRound(verb string) {
	key := a.key
	a.forfeit, a.outs = a.mismatch(verb), nil
	a.fail(a.forfeit)
	if key.faults = key.store.faultsOf(key.layout.ID); !a.round.Before(key.faults.heard) {
		key.faults.own = append(key.faults.own, a.round)
	}
}

func (a *access) enqueue() {
	a.span.Round(a.round.Step, a.round.Turn)
	for i := range a.key.channels {
		a.key.channels[i].enqueue(a)
	}
}

// place takes a key's layout, and starts the accesses that waited for it. The first is the init that asked.
func (e *entry) place(layout *protocol.Layout, creates bool) {
	s := e.store
	first, later := e.backlog[0], e.backlog[1:]
	e.layout, e.spec, e.table, e.backlog, e.faults = layout, layout.Spec, layout.Table, nil, s.faults[layout.ID]
	e.openChannels()
	delete(s.placing, e.name)
	s.placed[layout.ID] = e
	switch {
	case creates:
		first.enqueue()
		first.call.unsent++ // until the commit
		e.creating = len(e.channels)
	case first.fits():
	case e.async() || s.observing():
		first.forfeit = first.mismatch("called init with")
		first.fail(first.forfeit)
	default:
		first.round = e.upcoming(first.call.step)
		e.next = first.round.Next()
		first.forfeitRound("called init with")
		first.enqueue()
	}
	first.call.Release()
	for _, a := range later {
		if first.forfeit == nil {
			a.start()
			continue
		}
		// Its arguments were checked against the wrong spec.
		a.fail(first.forfeit)
		a.call.Release()
	}
}

// created commits the key once every server has its first value, which lets the other members' init complete.
func (e *entry) created(init *call) {
	if e.creating--; e.creating > 0 {
		return
	}
	s := e.store
	var peers []*engine.Peer
	for i := range e.channels {
		peers = append(peers, e.channels[i].peer)
	}
	engine.Fence(peers, func() {
		if !s.abandoned {
			s.server(0).Post(&wire.Frame{Header: s.header(protocol.Commit, e.layout.ID), Meta: wire.Fields(nil).Text(e.name)})
			init.Release()
		}
	})
}

// releaseSoon stands in for the link, for a frame that does not borrow the caller's memory.
func (c *call) releaseSoon() {
	if c.release == nil {
		c.release = c.Release
	}
	c.store.Node.Engine.Defer(c.release)
}

// Release implements transport.Lender.
func (c *call) Release() {
	s := c.store
	if c.unsent--; c.unsent > 0 || s.abandoned {
		return
	}
	c.completeIfDone()
	c.sending.leave()
	c.writing.leave()
}

// expect counts frames that the access is to send, and answers that it is to get.
func (a *access) expect(frames, answers int) {
	a.span.Expect(frames, answers)
	a.call.unsent += frames
	a.call.unanswered += answers
}

func (a *access) answered(bytes int) {
	a.span.Answered(bytes)
	a.call.unanswered--
	a.call.completeIfDone()
}

func (c *call) completeIfDone() {
	if c.unsent == 0 && c.unanswered == 0 {
		c.Complete(c.failure)
		c.stopPulling()
		for i := 0; c.verb.byRows() && i < len(c.accesses); i++ {
			c.store.recycle(c.accesses[i].rows)
		}
	}
}

func (c *call) stopPulling() {
	pulling := c.pulling
	c.pulling = nil
	pulling.leave()
}

// Withdraw implements core.Withdrawable.
func (c *call) Withdraw() bool {
	if c.verb != verbPull && c.verb != verbPullRows {
		return false
	}
	for i := range c.accesses {
		a := &c.accesses[i]
		a.void = true
		for j := range a.key.channels {
			a.key.channels[j].resume()
		}
	}
	c.stopPulling()
	return true
}

// stuck finds a key that the call is waiting on, and the channel, if the key has any.
func (c *call) stuck() (*entry, *channel) {
	for i := range c.accesses {
		key := c.accesses[i].key
		if key.layout == nil {
			return key, nil
		}
		for j := range key.channels {
			if key.channels[j].carries(c) {
				return key, &key.channels[j]
			}
		}
	}
	return c.accesses[0].key, nil
}

// Describe implements core.Operation.
func (c *call) Describe() string {
	if len(c.accesses) == 0 {
		return fmt.Sprintf("%s of no keys", c.verb)
	}
	key, _ := c.stuck()
	if len(c.accesses) > 1 {
		return fmt.Sprintf("%s of key %s and %d more", c.verb, key.name, len(c.accesses)-1)
	}
	return fmt.Sprintf("%s of key %s", c.verb, key.name)
}

// Awaited implements core.Operation.
func (c *call) Awaited() []int {
	s := c.store
	key, channel := c.stuck()
	switch {
	case key.layout == nil && s.Rank > 0:
		return s.Members[:1]
	case channel == nil:
		return s.Servers
	}
	channel.peer.Post(&wire.Frame{Header: s.header(protocol.Inquire, key.layout.ID)})
	// A server that does not answer, or waits for nobody, is itself the one awaited.
	awaited := s.awaited
	if s.awaited = nil; len(awaited) == 0 {
		return []int{channel.peer.ID}
	}
	return awaited
}
