package worker

import (
	"fmt"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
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
	node.Request
	store    *Store
	verb     verb
	priority int32
	accesses []access
	barriers uint64 // that began before it
	step     uint32
	table    *table.Spec     // of an init of one
	ids      []tensor.Tensor // by key, of a call by rows
	// loading is set for an init that a load makes, whose values are no reader's to see.
	loading bool
	// procedure is the one that made the call, if any did.
	procedure *keyProcedure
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
		if err := key.Check(); err != nil {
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
			known = s.addEntry(key, protocol.Form{Spec: values[i].Spec, Table: c.table})
		}
		if c.verb.pushes() {
			if err := known.checkOptimizable(known.settings); err != nil {
				return err
			}
		}
		if c.verb.byRows() {
			err = c.includeRows(known, one(c.ids, i), one(values, i), one(outs, i))
		} else {
			err = c.include(known, one(values, i), one(outs, i))
		}
		if err == nil && c.verb.pushes() && !c.verb.byRows() {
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
	return c.claimMemory()
}

// claimMemory refuses a call that would race a pending one for the caller's memory. An all-reduce has made its own
// claim, and an init makes none, since only one worker reads its values.
func (c *call) claimMemory() error {
	for i := 0; c.verb != verbAllReduce && c.verb != verbInit && i < len(c.accesses); i++ {
		a := &c.accesses[i]
		if err := c.store.collectives.ReserveForKey(&a.claim, a.key, a.values, a.outs); err != nil {
			c.releaseMemory()
			return err
		}
	}
	return nil
}

func (c *call) releaseMemory() {
	for i := range c.accesses {
		c.accesses[i].claim.Release()
	}
}

// one returns the i-th tensor as a list with no spare capacity, so that appending to it copies.
func one(tensors []tensor.Tensor, i int) []tensor.Tensor {
	if tensors == nil {
		return nil
	}
	return tensors[i : i+1 : i+1]
}

func (c *call) include(key *entry, value, out []tensor.Tensor) error {
	if key.Table != nil && c.verb != verbInit {
		return protocol.ErrNotDense(key.name, string(c.verb))
	}
	a := key.gathering
	switch {
	case a == nil:
		c.accesses = append(c.accesses, access{call: c, key: key, form: protocol.Form{Spec: key.Spec, Table: c.table}, values: value, outs: out, settings: key.settings})
		a = &c.accesses[len(c.accesses)-1]
		key.gathering = a
		if value != nil && !value[0].Equal(key.Spec) {
			a.form.Spec = tensor.Spec{DType: value[0].DType, Shape: append([]int64(nil), value[0].Shape...)}
		}
	case c.verb == verbInit:
		return nil
	case value != nil && !value[0].Equal(a.form.Spec):
		return status.Errorf(status.Argument, "key %s has values of %v and of %v in one call; they are summed, so they must be alike",
			key.name, a.form.Spec, value[0].Spec)
	default:
		a.values, a.outs = append(a.values, value...), append(a.outs, out...)
	}
	// An output that is like values of the wrong shape is part of that mismatch, which peers must hear of.
	if out != nil && !out[0].Equal(a.form.Spec) {
		return key.CheckOut(key.name, out[0].Spec)
	}
	return nil
}

// start makes the call pending, and starts each access whose key is ready for it.
func (c *call) start() {
	s := c.store
	s.Begin(&c.Request, c)
	c.sending = s.sending.join()
	if c.verb.pushes() || c.verb == verbInit && s.Rank == 0 {
		c.writing = s.writing.join()
	}
	if c.verb.pulls() {
		c.pulling = s.pulling.join()
	}
	c.unsent = 1 + len(c.accesses)
	for i := range c.accesses {
		a := &c.accesses[i]
		a.beginSpan()
		a.classChanges = a.key.classChanges
		if holder := a.key.procedure; holder != nil && c.procedure == nil {
			holder.held = append(holder.held, a)
		} else {
			a.startOncePlaced()
		}
	}
	c.Release()
}

// releaseSoon stands in for the link, for a frame that does not borrow the caller's memory.
func (c *call) releaseSoon() {
	if c.release == nil {
		c.release = c.Release
	}
	c.store.Node.Loop.Defer(c.release)
}

// Release implements transport.Lender.
func (c *call) Release() {
	s := c.store
	c.unsent--
	if c.unsent > 0 || s.abandoned {
		return
	}
	c.completeIfDone()
	c.sending.leave()
	c.writing.leave()
}

func (c *call) completeIfDone() {
	if c.unsent == 0 && c.unanswered == 0 {
		c.releaseMemory()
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

// Withdraw implements node.Withdrawable.
func (c *call) Withdraw() bool {
	if c.verb != verbPull && c.verb != verbPullRows {
		return false
	}
	for i := range c.accesses {
		a := &c.accesses[i]
		a.void = true
		a.key.resume()
	}
	c.releaseMemory()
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

// Describe implements node.Operation.
func (c *call) Describe() string {
	if len(c.accesses) == 0 {
		return fmt.Sprintf("%s of no keys", c.verb)
	}
	key, _ := c.stuck()
	if len(c.accesses) > 1 {
		return fmt.Sprintf("%s of key %s and %d more%s", c.verb, key.name, len(c.accesses)-1, c.store.clipper.explain(key))
	}
	return fmt.Sprintf("%s of key %s%s", c.verb, key.name, c.store.clipper.explain(key))
}

// Awaited implements node.Operation.
func (c *call) Awaited() []int {
	s := c.store
	key, channel := c.stuck()
	switch {
	case key.layout == nil && s.Rank > 0:
		return s.Members[:1]
	case channel == nil:
		return s.servers()
	}
	channel.notify(new(protocol.Inquire))
	// A server that does not answer, or waits for nobody, is itself the one awaited.
	awaited := s.awaited
	s.awaited = nil
	if len(awaited) == 0 {
		return []int{channel.peer.ID}
	}
	return awaited
}
