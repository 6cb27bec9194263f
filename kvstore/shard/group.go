package shard

import (
	"cmp"
	"fmt"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/shard/rounds"
	"github.com/gradwire/gradwire/kvstore/storage"
)

// Group is what the shards of one store on one loop share. The shell changes it between steps.
type Group struct {
	protocol.GroupSpec
	// Server names the node in messages.
	Server string
	// Programmed is set if the server's program takes the updates that have no optimizer.
	Programmed bool
	Pool       *buffer.Pool
	// Trace may be nil. Nothing depends on what it records.
	Trace *trace.Recorder

	Membership *rounds.Membership
	// Incarnations are those of the members' latest processes.
	Incarnations []int
	// Departures says why each member has left a group that is not elastic. It has no entry for the others.
	Departures map[int]error

	optimizers cache[optim.Settings]
	codecs     cache[compress.Settings]
	rowSum     storage.RowSum
}

// NewGroup has every member present.
func NewGroup(spec protocol.GroupSpec, pool *buffer.Pool) *Group {
	return &Group{
		GroupSpec: spec, Pool: pool,
		Membership: rounds.NewMembership(len(spec.Members)), Incarnations: make([]int, len(spec.Members)), Departures: map[int]error{},
		optimizers: cache[optim.Settings]{}, codecs: cache[compress.Settings]{},
	}
}

// cache remembers recent settings, which every push repeats.
type cache[T any] map[string]*T

func (c cache[T]) get(encoded []byte, decode func([]byte) (*T, error)) (*T, error) {
	const mostCached = 1024
	if known := c[string(encoded)]; known != nil || len(encoded) == 0 {
		return known, nil
	}
	settings, err := decode(encoded)
	if err == nil {
		if len(c) >= mostCached {
			clear(c)
		}
		c[string(encoded)] = settings
	}
	return settings, err
}

// rule is a protocol.Rule, decoded. Its optimizer and codec are nil for none.
type rule struct {
	optimizer         *optim.Settings
	codec             *compress.Settings
	nonce             uint64
	op                reduce.Op
	barriers, changes uint64
}

func (g *Group) decode(given *protocol.Rule, key *protocol.Layout) (rule, error) {
	optimizer, optimizerErr := g.optimizers.get(given.Optimizer, optim.Decode)
	codec, codecErr := g.codecs.get(given.Codec, compress.Decode)
	dtype := key.Spec.DType
	if optimizer != nil && (!dtype.IsFloat() || optim.RowWise(optimizer.Class()) && !key.HasRows()) ||
		codec != nil && dtype.Accumulator() != tensor.Float32 ||
		given.Op != reduce.Sum && (!key.IsReduction() || reduce.Check(given.Op, dtype) != nil) {
		return rule{}, wire.Malformed("a push of key %s, which holds %v, has a rule that does not suit it", key.Name, dtype)
	}
	return rule{optimizer, codec, given.Nonce, given.Op, given.Barriers, given.Changes}, cmp.Or(optimizerErr, codecErr)
}

// scope is what the components of one shard share: its place, its members, its stored state, and the step in progress.
type scope struct {
	group  *Group
	layout *protocol.Layout
	index  int // of part, in the layout
	part   placement.Part
	// members has each member's present process. An earlier one lives on while updates name it.
	members []*member
	// storage is whichever of dense and table is not nil.
	storage storage.Part
	dense   *storage.Dense
	table   *storage.Table

	now     int64
	effects *Effects
	failed  bool
}

func (s *scope) send(to int, message protocol.Message) {
	s.effects.Sends = append(s.effects.Sends, Send{To: to, Message: message})
}

// tell sends nothing to a process that has been replaced.
func (s *scope) tell(to *member, message protocol.Message) {
	if s.members[to.position] == to {
		s.send(to.position, message)
	}
}

func (s *scope) sendToPart(to int, message protocol.Message) {
	s.effects.Sends = append(s.effects.Sends, Send{To: to, ToPart: true, Message: message})
}

// check fails the shard unless err is nil, and reports whether it is.
func (s *scope) check(err error) bool {
	if err != nil && !s.failed {
		s.failed = true
		s.effects.Failure = fmt.Errorf("key %s: %w", s.layout.Name, err)
	}
	return err == nil
}

// node is a member's node ID, which is its rank in messages.
func (s *scope) node(member int) int { return s.group.Members[member] }

// nodesWhere lists the members that have not left, and for which holds is true.
func (s *scope) nodesWhere(holds func(member int) bool) (nodes []int) {
	for member, node := range s.group.Members {
		if holds(member) && s.group.Departures[member] == nil {
			nodes = append(nodes, node)
		}
	}
	return nodes
}
