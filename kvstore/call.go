package kvstore

import (
	"fmt"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/protocol"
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
