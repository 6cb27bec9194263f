package worker

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// lockstep keeps the members' procedures in step: by collectives, or in an elastic store, whose members may die at
// any point, by meetings at the scheduler, of which all survivors get the same account.
type lockstep struct {
	*procedure
	// leader is the member that opens the folder. In an elastic store, participants are the nodes that have not departed.
	leader       int
	participants []int
	// step is the store's when the procedure began.
	step uint32
	// The leader lets no more than patience pass after the others last heard from it.
	heard    time.Time
	patience time.Duration
}

// lockstepName is what a time-out prints.
const lockstepName = "gradwire: save or load, which every worker must call"

// backgroundName keeps the meetings of a save in the background apart from those of the next procedure.
const backgroundName = "gradwire: save_async"

// longestSilence is short of the time after which a wait is warned of.
const longestSilence = 10 * time.Second

var errLeaderLost = errors.New("the worker that led it has departed")

// together runs work on every member after a barrier. A replacement that has yet to join takes no part.
//
// A save that is cancelled counts as not called on that member, so the others wait for its next.
func together(p *procedure, work func(*lockstep) error) error {
	if err := p.awaitSave(); err != nil {
		return err
	}
	observing := false
	p.store.Node.Loop.Do(func() { observing = p.store.observing() })
	for !observing {
		l := &lockstep{procedure: p, step: p.store.step, patience: min(p.store.Timeout()/8, longestSilence)}
		err := l.attempt(func() error { return work(l) })
		if status.CodeOf(err) != status.Cancelled || p.ctx.Err() != nil || p.locked(func() error { return nil }) != nil {
			return err
		}
	}
	return nil
}

// attempt runs work again, with another leader, if the first departs.
func (l *lockstep) attempt(work func() error) error {
	if l.store.Elastic {
		defer l.store.Node.Loop.Do(l.store.Resume)
	}
	if err := l.meet(); err != nil {
		return err
	}
	for {
		l.heard = l.store.Node.Now()
		if err := l.awaitDepartures(); err != nil {
			return err
		}
		if err := work(); !errors.Is(err, errLeaderLost) {
			return err
		}
		l.leader = slices.Index(l.store.Members, l.participants[0])
	}
}

// awaitDepartures has the leader wait until every loop has dropped the members that the meetings went on without.
// A departure closes rounds, and each loop acts on it in its own time, so a save could find a round in some parts only.
func (l *lockstep) awaitDepartures() error {
	s := l.store
	if !s.Elastic || !l.leads() {
		return nil
	}
	return l.do(func() (*node.Request, error) {
		fence := &protocol.Fence{Settle: true}
		for position, member := range s.Members {
			if last := s.Node.LastDeparted(s.Group, member); last >= 0 && !slices.Contains(l.participants, member) {
				fence.Without = append(fence.Without, protocol.Session{Member: position, Incarnation: last})
			}
		}
		if fence.Without == nil {
			return nil, nil
		}
		dropped := &milestone{name: l.verb, servers: s.servers()}
		s.Begin(&dropped.Request, dropped)
		s.callRoll(&rollCall{message: fence, done: func() { dropped.Complete(nil) }})
		return &dropped.Request, nil
	})
}

// undisturbed has the leader repeat work, after undo, until no member has departed while it ran.
func (l *lockstep) undisturbed(work func() error, undo func()) error {
	for l.store.Elastic {
		present := len(l.participants)
		err := l.awaitDepartures()
		if err == nil {
			err = work()
		}
		// A member may have come to the first meeting long ago. One that comes to the second has outlived the work.
		for meeting := 0; err == nil && meeting < 2; meeting++ {
			err = l.signal()
		}
		if err != nil || len(l.participants) == present {
			return err
		}
		undo()
	}
	return work()
}

func (l *lockstep) leads() bool { return l.store.Rank == l.leader }

// pause is a barrier of those who are in the procedure.
func (l *lockstep) pause() error {
	var barrier *node.Meeting
	// A round that every member has pushed to must be applied first, so no push may stay parked.
	_ = l.do(func() (*node.Request, error) {
		drained := &milestone{name: l.verb, servers: l.store.servers()}
		l.store.Begin(&drained.Request, drained)
		l.store.drain(func() { drained.Complete(nil) })
		return &drained.Request, nil
	})
	err := l.do(func() (*node.Request, error) {
		barrier = l.store.beginBarrier(node.Arrival{Among: l.participants, Exclusive: l.store.Elastic})
		return &barrier.Request, nil
	})
	if barrier != nil && barrier.Nodes != nil {
		l.participants = barrier.Nodes
	}
	return err
}

// meet is a barrier with one outcome: a failure that it reports to any member ends the procedure for all.
func (l *lockstep) meet() error {
	// Only the first barrier skips. At a load's last, this worker may have heard of only some of the discarded rounds.
	_ = l.locked(func() error { // A store that has failed refuses the barrier too.
		l.store.skipUnpushed()
		return nil
	})
	earlier := l.pause()
	failed, cancelled, err := l.poll(earlier != nil, l.ctx.Err() != nil)
	if err == nil && failed < 0 && cancelled {
		return errCancelled(l.verb)
	}
	if err != nil || failed < 0 {
		return cmp.Or(earlier, err)
	}
	_, err = l.share(failed, earlier, nil)
	if errors.Is(err, errLeaderLost) {
		return l.meet()
	}
	return fmt.Errorf("the %s did nothing, because of an earlier failure on rank %d: %w", l.verb, l.store.Members[failed], err)
}

// poll returns the last member that has failed, or -1, and whether any has cancelled the procedure.
func (l *lockstep) poll(failed, cancelled bool) (lastFailed int, anyCancelled bool, err error) {
	if !l.store.Elastic {
		last := []int64{-1, -1}
		for i, happened := range []bool{failed, cancelled} {
			if happened {
				last[i] = int64(l.store.Rank)
			}
		}
		value := []tensor.Tensor{{Spec: tensor.Spec{DType: tensor.Int64, Shape: []int64{2}}, Data: tensor.BytesOf(last)}}
		err = l.collect(collective.Call{Kind: collective.AllReduce, Op: reduce.Max, Inputs: value, Outputs: value})
		return int(last[0]), last[1] >= 0, err
	}
	lastFailed = -1
	shares, err := l.exchange(wire.Fields(nil).Bool(failed).Bool(cancelled))
	for i, share := range shares {
		reader := wire.Read(share)
		if reader.Bool() {
			lastFailed = slices.Index(l.store.Members, l.participants[i])
		}
		anyCancelled = reader.Bool() || anyCancelled
	}
	if err == nil {
		l.leader = slices.Index(l.store.Members, l.participants[0])
	}
	return lastFailed, anyCancelled, err
}

// exchange meets at the scheduler. It drops the participants that did not come, and returns what each other one sent.
func (l *lockstep) exchange(own []byte) ([][]byte, error) {
	var meeting *node.Meeting
	err := l.do(func() (*node.Request, error) {
		arrival := node.Arrival{Name: lockstepName, Step: l.step, Among: l.participants, Share: own}
		if l.background {
			arrival.Name = backgroundName
			l.store.PostponeClose()
		}
		meeting = l.store.Meet(l.verb, arrival)
		meeting.Aside = l.background
		return &meeting.Request, nil
	})
	if err != nil {
		return nil, err
	}
	l.participants = meeting.Nodes
	return meeting.Shares, nil
}

// shareBytes keeps a message to the scheduler small.
const shareBytes = 1 << 20

// share gives every member root's outcome, and its message if it succeeded. That comes in pieces, of which the first may be
// the empty ones of keepAlive.
func (l *lockstep) share(root int, outcome error, message wire.Fields) (*wire.Reader, error) {
	var unsent, whole []byte
	if l.store.Rank == root {
		unsent = append(wire.Fields(nil).Text(l.verb).Failure(outcome), message...)
	}
	for more := true; more; {
		bytes := min(len(unsent), shareBytes)
		piece, err := l.spread(root, append(wire.Fields(nil).Bool(bytes < len(unsent)), unsent[:bytes]...))
		if err != nil {
			return nil, err
		}
		reader := wire.Read(piece)
		more = reader.Bool()
		unsent, whole = unsent[bytes:], append(whole, reader.Rest()...)
	}
	reader := wire.Read(whole)
	if verb := reader.Text(); verb != l.verb {
		failure := status.Errorf(status.Mismatch, "rank %d called %s, but rank %d called %s", l.store.Members[root], verb, l.store.Members[l.store.Rank], l.verb)
		l.store.Abort(failure.Error())
		return nil, failure
	}
	return &reader, reader.Failure()
}

// keepAlive is for the leader to call whenever it has made progress, while the others wait in share. So their deadline
// bounds a stall, and not the whole procedure.
func (l *lockstep) keepAlive() {
	if l.store.Node.Now().Sub(l.heard) >= l.patience {
		_ = l.signal() // A failure is the store's, which the next request finds.
	}
}

// signal sends an empty piece to those who wait in share.
func (l *lockstep) signal() error {
	_, err := l.spread(l.leader, wire.Fields(nil).Bool(true))
	return err
}

func (l *lockstep) spread(root int, data []byte) ([]byte, error) {
	defer func() { l.heard = l.store.Node.Now() }()
	if l.store.Rank != root {
		data = nil
	}
	// Collectives go in the order of their calls, so only a meeting can run beside the program's.
	if l.store.Elastic || l.background {
		shares, err := l.exchange(data)
		if at := slices.Index(l.participants, l.store.Members[root]); err == nil && at >= 0 {
			return shares[at], nil
		}
		return nil, cmp.Or(err, errLeaderLost)
	}
	length := []int64{int64(len(data))}
	if err := l.broadcast(root, tensor.BytesOf(length)); err != nil {
		return nil, err
	}
	if l.store.Rank != root {
		data = make([]byte, length[0])
	}
	return data, l.broadcast(root, data)
}

func (l *lockstep) broadcast(root int, data []byte) error {
	call := collective.Call{Kind: collective.Broadcast, Root: root, Outputs: []tensor.Tensor{byteTensor(data)}}
	if l.store.Rank == root {
		call.Inputs = call.Outputs
	}
	return l.collect(call)
}

func (l *lockstep) collect(call collective.Call) error {
	call.Name = lockstepName
	return l.do(func() (*node.Request, error) { return l.store.collectives.Start(&call) })
}

// transfer moves data between two members. Every member calls it, and the rest ignore data.
func (l *lockstep) transfer(from, to int, data []byte) error {
	call := collective.Call{Kind: collective.AllToAll}
	for range l.store.Members {
		call.Inputs, call.Outputs = append(call.Inputs, byteTensor(nil)), append(call.Outputs, byteTensor(nil))
	}
	switch l.store.Rank {
	case from:
		call.Inputs[to] = byteTensor(data)
	case to:
		call.Outputs[from] = byteTensor(data)
	}
	return l.collect(call)
}

func byteTensor(data []byte) tensor.Tensor {
	return tensor.Tensor{Spec: tensor.Spec{DType: tensor.Uint8, Shape: []int64{int64(len(data))}}, Data: data}
}
