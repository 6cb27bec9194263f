package collective

import (
	"maps"
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
)

// A member that has run out of work stands in for itself until all have: it gives zeros to the others' all-reduces.
// It learns of them by following the next member, which announces each call that it offers. If that one is standing in
// too, it announces its zeros in turn, so a ring of links is enough.
//
// No call may be announced to a member that has made it. So a member follows only once all its calls have ended, and
// says how many those were. The other begins to announce when it has ended as many. It cannot end more without the
// follower, so its pending calls are then exactly those that the follower lacks.

const (
	// standInName is that of the all-reduce which ends the wait. No caller's name has a NUL.
	standInName = "\x00join"
	// refusalCodec marks the offer with which a member that stands in fails a call that zeros cannot serve.
	refusalCodec = "\x00"
)

// follower is the previous member, while it stands in.
type follower struct {
	// waits and ended count the waits and the calls that it had ended when it began to follow.
	waits  int
	ended  uint32
	served bool
}

// standIn is the caller's request. It outlasts the calls that are made on its behalf.
type standIn struct {
	node.Request
	group *Group
	call  Call
	// closing is the all-reduce that ends the wait. It is nil until this member's earlier calls have ended.
	closing *node.Request
}

func (s *standIn) Describe() string { return kinds[StandIn].name }

func (s *standIn) Awaited() []int {
	if s.closing == nil || s.closing.Completed() {
		return nil
	}
	return s.closing.Operation().Awaited()
}

func (g *Group) startStandIn(call *Call) (*node.Request, error) {
	if g.standIn != nil {
		return nil, errStandingIn(call)
	}
	s := &standIn{group: g, call: *call}
	s.call.Kind = AllReduce
	s.call.Name = standInName
	g.standIn = s
	g.customer.Begin(&s.Request, s)
	s.advance()
	return &s.Request, nil
}

func errStandingIn(call *Call) error {
	return status.Errorf(status.Argument, "%v was called while this member waits in join; wait for that first", call)
}

// advance acts whenever the member has no call pending: first to follow, and then to finish.
func (s *standIn) advance() {
	g := s.group
	if g.abandoned || g.standIn != s || g.pending > 0 {
		return
	}
	if s.closing != nil {
		g.standIn = nil
		s.Complete(s.closing.Result())
		return
	}
	if next := g.neighbor(1); next != g.customer.Rank {
		counts := wire.Fields(nil).Int(g.waits).Int(int(g.customer.Collectives))
		g.customer.Peer(next).Post(&wire.Frame{Header: g.header(kindFollow, 0), Meta: counts})
	}
	closing, err := g.startChecked(&s.call, nil)
	if err != nil {
		g.fail(err)
		return
	}
	s.closing = closing
}

func (g *Group) neighbor(step int) int {
	members := len(g.customer.Members)
	return (g.customer.Rank + members + step) % members
}

// noteEnd follows the end of each call.
func (g *Group) noteEnd(call *Call) {
	if call.Name == standInName {
		g.waits++
	}
	g.serveFollower()
	if g.standIn != nil {
		g.node.Loop.Defer(g.standIn.advance)
	}
}

func (g *Group) takeFollow(member int, frame *wire.Frame) error {
	reader := wire.Read(frame.Meta)
	waits, ended := reader.Int(math.MaxInt), reader.Int(math.MaxUint32)
	if reader.Err() != nil || member != g.neighbor(-1) {
		return wire.Malformed("a request to follow a member's calls is cut short, or came by the wrong way")
	}
	g.follower = &follower{waits: waits, ended: uint32(ended)}
	g.serveFollower()
	return nil
}

// serveFollower forgets a follower whose wait has ended, or begins to serve one if it is time.
func (g *Group) serveFollower() {
	if g.follower != nil && g.follower.waits < g.waits {
		g.follower = nil
	}
	if f := g.follower; f == nil || f.served || f.waits != g.waits || f.ended != g.customer.Collectives || g.abandoned {
		return
	}
	g.follower.served = true
	for _, name := range slices.Sorted(maps.Keys(g.matchers)) {
		queues := g.matchers[name]
		for i := range queues.offered {
			g.announce(&(*queues.calls.At(i)).call)
		}
	}
}

func (g *Group) announce(call *Call) {
	if g.follower == nil || !g.follower.served || call.Name == standInName {
		return
	}
	frame := wire.Frame{Header: g.header(kindAnnounce, 0)}
	frame.Priority = call.Priority
	frame.Meta = wire.Fields(nil).Text(call.Name)
	if call.Kind == AllReduce && call.Codec == "" {
		frame.Meta = wire.Fields(frame.Meta).Int(int(call.Op)).Spec(call.first())
	}
	g.customer.Peer(g.neighbor(-1)).Post(&frame)
}

func (g *Group) takeAnnouncement(member int, frame *wire.Frame) error {
	reader := wire.Read(frame.Meta)
	call := &Call{Kind: AllReduce, Name: reader.Text(), Priority: frame.Priority, Codec: refusalCodec}
	spec := tensor.Spec{DType: tensor.Uint8}
	if len(reader.Rest()) > 0 {
		call.Codec = ""
		call.Op = reduce.Op(reader.Int(255))
		spec = reader.Spec()
	}
	if reader.Err() != nil || member != g.neighbor(1) || g.standIn == nil {
		return wire.Malformed("a call was announced badly, or to a member that did not ask")
	}
	call.Inputs = []tensor.Tensor{{Spec: spec, Data: make([]byte, spec.Elements()*spec.DType.Size())}}
	call.Outputs = call.Inputs
	if err := g.check(call); err != nil {
		return wire.Malformed("an announced call is invalid: %v", err)
	}
	// The others are at work, so this wait is no stall.
	g.standIn.Renew()
	g.standIn.closing.Renew()
	g.node.Loop.Defer(func() {
		if g.abandoned {
			return
		}
		request, err := g.startChecked(call, nil)
		if err != nil {
			g.fail(err)
			return
		}
		request.Then(func(error) {}) // A mismatch is for those who made the call to hear.
	})
	return nil
}
