// Package worker is a store as its user sees it: the calls on keys, and saving and loading them.
//
// A call becomes one access for each key. An access is queued on the key's channels, one for each part, and the loop
// draws its chunks from there as the links have credit. So a key's accesses reach each part in the order of the calls,
// and the caller's memory is seldom copied. The lock of the node's first loop guards all of a store's state.
package worker

import (
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/rows"
)

// mostSpares bounds each kind of object that a store keeps for reuse.
const mostSpares = 256

// Store is a customer with its keys and collectives. Any thread may call its exported methods.
type Store struct {
	*node.Customer
	process     *node.Process
	options     Options
	collectives *collective.Group

	links     links
	recovery  recovery
	rollCalls []*rollCall

	keys      map[Key]*entry
	userKeys  []*entry          // all but the hidden ones, oldest first
	placing   map[string]*entry // by name, until their layouts come
	placed    map[uint32]*entry
	faults    map[uint32]*faults // by key ID, since one may come before its key's layout
	hidden    hiddenKeys
	step      uint32
	awaited   []int // as a server last said
	abandoned bool
	joined    bool // as a replacement
	// Barriers that have begun, and that have ended.
	barriers, settled uint64

	scratchWords    []uint64
	mover           reduce.RowMover
	selections      fifo.Spares[rows.Selection]
	encoders        fifo.Spares[encoder]
	decoders        fifo.Spares[decoder]
	next            nextMessages
	windows         map[int]*window // by server
	staged          window          // over all servers
	voting          []*entry        // the tables whose updates may wait for a vote or a disk, and then be refused
	defaultSettings *optim.Settings
	clipper         clipper
	codecs          codecs
	lastCodec       *compress.Settings // that an answer named
	queries         map[uint64]*query  // by ticket
	tickets         uint64
	exclusion       *exclusion // of the latest procedure that has the whole store, until it ends
	saving          *backgroundSave
	publisher       publisher
	holding         []*keyProcedure // that hold calls up, oldest first
	// restoring has the residuals that wait for their key's next push.
	restoring map[Key]*keySnapshot

	// The calls that have frames to send, those of them that a close must wait for, and those that await values.
	sending, writing, pulling tally
	// flushing is set once the store is closing, and draining while a save or load waits for earlier pushes to go.
	flushing, draining bool
}

func newStore(process *node.Process, customer *node.Customer, options Options) *Store {
	s := &Store{
		Customer: customer, process: process, options: options, collectives: collective.Attach(customer),
		keys: map[Key]*entry{}, placing: map[string]*entry{}, placed: map[uint32]*entry{}, faults: map[uint32]*faults{},
		windows: map[int]*window{}, queries: map[uint64]*query{}, recovery: recovery{requests: map[uint64]*kept{}},
	}
	s.links.customer = customer
	s.links.spec = protocol.GroupSpec{
		Members: s.Members, Servers: s.Servers, CustomerID: s.ID,
		Deterministic: options.Deterministic, Async: s.async(), Elastic: s.Elastic, Staleness: options.Staleness,
	}
	customer.Attach(attachment{s})
	node.ServiceOf[*workers](customer.Node).stores[customer.Group] = s
	return s
}

func (s *Store) async() bool { return s.options.Type == DistAsync }

// locked runs work under the lock, if the store takes requests. It first waits for a save, load or join in progress.
func (s *Store) locked(work func() error) (err error) {
	for {
		var busy *exclusion
		s.Node.Loop.Do(func() {
			err, busy = s.Usable(), s.exclusion
			if err == nil && busy == nil {
				err = work()
			}
		})
		if err != nil || busy == nil {
			return err
		}
		if err = busy.await(s.Label); err != nil {
			return err
		}
	}
}

func (s *Store) submit(begin func() (*node.Request, error)) (request *node.Request, err error) {
	err = s.locked(func() (err error) {
		request, err = begin()
		return err
	})
	return request, err
}

func (s *Store) checkKeyed() error {
	if s.options.Name != "" {
		return status.Errorf(status.Argument, "%s is for collectives alone, and has no keys", s.Label)
	}
	return nil
}

// Collective begins an all-reduce or one of its kin.
func (s *Store) Collective(call *collective.Call) (*node.Request, error) {
	return s.collective(call, (*collective.Group).Start)
}

// RunCollective is Collective for a caller that will wait. The request is nil if the call has already succeeded.
func (s *Store) RunCollective(call *collective.Call) (*node.Request, error) {
	return s.collective(call, (*collective.Group).Run)
}

func (s *Store) collective(call *collective.Call, start func(*collective.Group, *collective.Call) (*node.Request, error)) (*node.Request, error) {
	if s.Elastic && (call.Kind != collective.AllReduce || s.async()) {
		return nil, s.errNotElastic()
	}
	return s.contribute(func() (*node.Request, error) {
		codec, err := s.codecOf(call)
		switch {
		case err != nil:
			return nil, err
		case codec != nil || s.Elastic:
			return s.startReduction(call, codec)
		}
		return start(s.collectives, call)
	})
}

func (s *Store) errNotElastic() error {
	return status.Errorf(status.Argument, "%s is elastic, so its only collective is allreduce, and that only in %q; use keys instead", s.Label, DistSync)
}

// Message begins a send or a receive.
func (s *Store) Message(call *collective.Call) (message *collective.Message, err error) {
	if s.Elastic {
		return nil, s.errNotElastic()
	}
	err = s.locked(func() (err error) {
		message, err = s.collectives.StartMessage(call)
		return err
	})
	return message, err
}

// Init stores member 0's values.
func (s *Store) Init(keys []Key, values []tensor.Tensor) (*node.Request, error) {
	return s.begin(&call{verb: verbInit}, keys, values, nil)
}

// Push contributes to each key's next round.
func (s *Store) Push(keys []Key, values []tensor.Tensor, priority int32) (*node.Request, error) {
	return s.begin(&call{verb: verbPush, priority: priority}, keys, values, nil)
}

// Pull reads each key's value after the round of this worker's last push.
func (s *Store) Pull(keys []Key, outs []tensor.Tensor, priority int32) (*node.Request, error) {
	return s.begin(&call{verb: verbPull, priority: priority}, keys, nil, outs)
}

// PushPull is Push and then Pull, in one round trip.
func (s *Store) PushPull(keys []Key, values, outs []tensor.Tensor, priority int32) (*node.Request, error) {
	return s.begin(&call{verb: verbPushPull, priority: priority}, keys, values, outs)
}

func (s *Store) begin(c *call, keys []Key, values, outs []tensor.Tensor) (*node.Request, error) {
	start := func() (*node.Request, error) {
		const smallBytes = 16 << 10
		request, err := s.start(c, keys, values, outs)
		if err == nil && len(keys) == 1 && c.accesses[0].form.Spec.Bytes() <= smallBytes && !c.verb.byRows() {
			request.Small()
		}
		if err == nil && c.verb.byRows() {
			s.Node.Loop.Together()
		}
		return request, err
	}
	if c.verb.pushes() {
		return s.contribute(start)
	}
	return s.submit(start)
}

func (s *Store) start(c *call, keys []Key, values, outs []tensor.Tensor) (*node.Request, error) {
	c.store = s
	c.barriers = s.barriers
	if c.procedure != nil {
		c.step = c.procedure.step
	} else if c.verb != verbAllReduce {
		c.step = s.step
	}
	if err := c.gather(keys, values, outs); err != nil {
		return nil, err
	}
	c.start()
	return &c.Request, nil
}

// Spec is the dtype and shape of a key that this worker has initialized.
func (s *Store) Spec(key Key) (spec tensor.Spec, err error) {
	err = s.locked(func() error {
		known, err := s.entry(key)
		if err == nil {
			spec = known.Spec
		}
		return err
	})
	return spec, err
}

func (s *Store) entry(key Key) (*entry, error) {
	if known := s.keys[key]; known != nil {
		return known, nil
	}
	return nil, status.Errorf(status.Argument, "key %v is unknown in %s; call init for it first, on every worker", key, s.Label)
}

// Abort fails the store with a reason that its peers are told.
func (s *Store) Abort(reason string) {
	s.Node.Loop.Do(func() { s.Fail(status.Errorf(status.Cancelled, "%s was aborted: %s", s.Label, reason)) })
}

// Position is this worker's among the members. It is known once the store has opened.
func (s *Store) Position() (rank int, err error) {
	if !s.Opened.Completed() {
		return 0, status.Errorf(status.Argument, "%s is still joining its job, so its rank is unknown", s.Label)
	}
	return s.Rank, nil
}

// Stats reads the counters of the store's node.
func (s *Store) Stats() (stats node.Stats) {
	s.Node.Loop.Do(func() { stats = s.Node.Stats() })
	return stats
}

// attachment keeps the methods of node.Attachment, which need the lock, off Store.
type attachment struct{ *Store }

// Flush lets pushes go without credit, which would mean waiting for other workers.
func (c attachment) Flush(done func()) {
	c.flushing = true
	if c.Replicated() {
		c.skipUnpushed() // The hand-over waits for every round that has closed.
	}
	for len(c.holding) > 0 {
		c.holding[0].release()
	}
	c.writing.after(func() {
		c.afterSave(func() {
			if !c.Replicated() {
				done()
				return
			}
			c.recovery.closing.done = done
			c.handOver()
		})
	})
	for _, id := range slices.Sorted(maps.Keys(c.placed)) {
		c.placed[id].resume()
	}
}

func (c attachment) Abandon() {
	c.abandoned = true
	for _, id := range slices.Sorted(maps.Keys(c.placed)) {
		c.placed[id].abandon()
	}
	for _, request := range c.recovery.requests {
		c.discard(request)
	}
	savers.forget(c.Store)
	delete(node.ServiceOf[*workers](c.Node).stores, c.Group)
}

// Unreported moves this worker past each failed round, as a push to it would have. A barrier leaves out
// what a faster member did after that barrier, since the members must all skip the same rounds.
func (c attachment) Unreported() (failure error) {
	c.settled++
	for _, id := range slices.Sorted(maps.Keys(c.faults)) {
		key, failed := c.placed[id], c.faults[id]
		for key != nil && len(failed.unreported) > 0 && (c.abandoned || failed.unreported[0].barriers < c.settled) {
			after := failed.unreported[0].round.Next()
			key.next = protocol.Later(key.next, after)
			failure = failed.report(after)
		}
	}
	return failure
}

func (s *Store) faultsOf(id uint32) *faults {
	if s.faults[id] == nil {
		s.faults[id] = new(faults)
	}
	return s.faults[id]
}
