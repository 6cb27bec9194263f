// Package kvstore is what keys mean. This package is the worker's side, and package server the other.
//
// A call becomes one access for each key. An access is queued on the key's channels, one for each server that
// holds a part, and the engine draws its chunks from there as the links have credit.
package kvstore

import (
	"strings"
	"sync"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/round"
	"github.com/gradwire/gradwire/kvstore/rows"
	"github.com/gradwire/gradwire/kvstore/server"
	"github.com/gradwire/gradwire/kvstore/table"
)

// mostSpares bounds each kind of object that a store keeps for reuse.
const mostSpares = 256

// Store is a customer with its keys and collectives. Any thread may call its exported methods.
type Store struct {
	*core.Customer
	options     Options
	collectives *collective.Group

	keys      map[Key]*entry
	placing   map[string]*entry // by name, until their layouts come
	placed    map[uint32]*entry
	faults    map[uint32]*faults // by key ID, since one may come before its key's layout
	greeted   []bool             // by server
	step      uint32
	awaited   []int // as a server last said
	abandoned bool
	joined    bool       // as a replacement
	joining   sync.Mutex // which is taken before the lock
	// Barriers that have begun, and that have ended.
	barriers, settled uint64

	scratchWords    []uint64
	selections      fifo.Spares[rows.Selection]
	encoders        fifo.Spares[encoder]
	decoders        fifo.Spares[decoder]
	windows         []window // by server
	defaultSettings *optim.Settings
	codecs          codecs
	lastCodec       *compress.Settings // that an answer named
	queries         map[uint64]*query  // by ticket
	tickets         uint64
	errand          string // the one in progress

	// The calls that have frames to send, those of them that a close must wait for, and those that await values.
	sending, writing, pulling tally
	flushing                  bool
}

func newStore(customer *core.Customer, options Options) *Store {
	s := &Store{
		Customer: customer, options: options, collectives: collective.Attach(customer),
		keys: map[Key]*entry{}, placing: map[string]*entry{}, placed: map[uint32]*entry{}, faults: map[uint32]*faults{},
		greeted: make([]bool, len(customer.Servers)), windows: make([]window, len(customer.Servers)), queries: map[uint64]*query{},
	}
	customer.Attach(client{s})
	core.ServiceOf[*workers](customer.Node).stores[customer.Group] = s
	return s
}

func (s *Store) async() bool { return s.options.Type == DistAsync }

// locked runs work under the lock, if the store takes requests.
func (s *Store) locked(work func() error) (err error) {
	s.Node.Engine.Do(func() {
		if err = s.Usable(); err == nil && s.errand != "" {
			err = status.Errorf(status.Argument, "%s is in the middle of a %s; wait for that first", s.Label, s.errand)
		}
		if err == nil {
			err = work()
		}
	})
	return err
}

func (s *Store) submit(begin func() (*core.Request, error)) (request *core.Request, err error) {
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
func (s *Store) Collective(call *collective.Call) (*core.Request, error) {
	if s.Elastic && (call.Kind != collective.AllReduce || s.async()) {
		return nil, s.errNotElastic()
	}
	return s.contribute(func() (*core.Request, error) {
		codec, err := s.codecOf(call)
		switch {
		case err != nil:
			return nil, err
		case codec != nil || s.Elastic:
			return s.startReduction(call, codec)
		}
		return s.collectives.Start(call)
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
func (s *Store) Init(keys []Key, values []tensor.Tensor) (*core.Request, error) {
	return s.begin(&call{verb: verbInit}, keys, values, nil)
}

// Push contributes to each key's next round.
func (s *Store) Push(keys []Key, values []tensor.Tensor, priority int32) (*core.Request, error) {
	return s.begin(&call{verb: verbPush, priority: priority}, keys, values, nil)
}

// Pull reads each key's value after the round of this worker's last push.
func (s *Store) Pull(keys []Key, outs []tensor.Tensor, priority int32) (*core.Request, error) {
	return s.begin(&call{verb: verbPull, priority: priority}, keys, nil, outs)
}

// PushPull is Push and then Pull, in one round trip.
func (s *Store) PushPull(keys []Key, values, outs []tensor.Tensor, priority int32) (*core.Request, error) {
	return s.begin(&call{verb: verbPushPull, priority: priority}, keys, values, outs)
}

func (s *Store) begin(c *call, keys []Key, values, outs []tensor.Tensor) (*core.Request, error) {
	start := func() (*core.Request, error) {
		const smallBytes = 16 << 10
		request, err := s.start(c, keys, values, outs)
		if err == nil && len(keys) == 1 && c.accesses[0].spec.Bytes() <= smallBytes && !c.verb.byRows() {
			request.Small()
		}
		return request, err
	}
	if c.verb.pushes() {
		return s.contribute(start)
	}
	return s.submit(start)
}

func (s *Store) start(c *call, keys []Key, values, outs []tensor.Tensor) (*core.Request, error) {
	if c.store, c.barriers = s, s.barriers; c.verb != verbAllReduce {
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
			spec = known.spec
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

// addEntry copies what it keeps: a call's keys and shapes are the caller's memory.
func (s *Store) addEntry(key Key, spec tensor.Spec, hashed *table.Spec) *entry {
	key.Name, spec.Shape = strings.Clone(key.Name), append([]int64(nil), spec.Shape...)
	added := &entry{store: s, name: key.String(), spec: spec, table: hashed, reduction: key.Reduced != ""}
	if !added.reduction {
		added.settings = s.defaultSettings
	}
	s.keys[key], s.placing[added.name] = added, added
	s.server(0).Post(&wire.Frame{Header: s.header(protocol.Declare, 0), Meta: protocol.AppendForm(wire.Fields(nil).Text(added.name), spec, hashed)})
	return added
}

func (s *Store) header(kind uint8, key uint32) wire.Header {
	return wire.Header{Service: wire.ServiceKeyServer, Kind: kind, Group: s.Group, Key: key}
}

// server returns a server's peer, having greeted it.
func (s *Store) server(position int) *engine.Peer {
	peer := s.Node.Engine.Peer(s.Servers[position])
	if !s.greeted[position] {
		s.greeted[position] = true
		greeting := protocol.Greeting{
			Members: s.Members, Servers: s.Servers, CustomerID: s.ID,
			Deterministic: s.options.Deterministic, Async: s.async(), Elastic: s.Elastic, Staleness: s.options.Staleness,
		}
		peer.Post(&wire.Frame{Header: s.header(protocol.Greet, 0), Meta: greeting.Append(nil)})
	}
	return peer
}

// Abort fails the store with a reason that its peers are told.
func (s *Store) Abort(reason string) {
	s.Node.Engine.Do(func() { s.Fail(status.Errorf(status.Cancelled, "%s was aborted: %s", s.Label, reason)) })
}

// Position is this worker's among the members. It is known once the store has opened.
func (s *Store) Position() (rank int, err error) {
	if !s.Opened.Completed() {
		return 0, status.Errorf(status.Argument, "%s is still joining its job, so its rank is unknown", s.Label)
	}
	return s.Rank, nil
}

// Stats are the counters of a store's node.
type Stats struct {
	core.Stats
	StoredBytes int `json:"stored_bytes"`
}

// Stats reads the counters.
func (s *Store) Stats() (stats Stats) {
	s.Node.Engine.Do(func() { stats = Stats{s.Node.Stats(), core.ServiceOf[*server.Server](s.Node).StoredBytes()} })
	return stats
}

// client keeps the methods of core.Client, which need the lock, off Store.
type client struct{ *Store }

// Flush lets pushes go without credit, which would mean waiting for other workers.
func (c client) Flush(done func()) {
	c.flushing = true
	c.writing.after(done)
	for _, key := range c.placed {
		for i := range key.channels {
			key.channels[i].stream.Wake()
		}
	}
}

func (c client) Abandon() {
	c.abandoned = true
	for _, key := range c.placed {
		key.carried.drop()
		for i := range key.channels {
			key.channels[i].abandon()
		}
	}
	delete(core.ServiceOf[*workers](c.Node).stores, c.Group)
}

// Unreported moves this worker past each failed round, as a push to it would have. A barrier leaves out
// what a faster member did after that barrier, since the members must all skip the same rounds.
func (c client) Unreported() (failure error) {
	c.settled++
	for id, failed := range c.faults {
		key := c.placed[id]
		for key != nil && len(failed.unreported) > 0 && (c.abandoned || failed.unreported[0].barriers < c.settled) {
			after := failed.unreported[0].round.Next()
			key.next, failure = round.Later(key.next, after), failed.report(after)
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
