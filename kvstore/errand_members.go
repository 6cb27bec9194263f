package kvstore

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
)

// This file is how the members of an errand keep in step: by collectives, or in an elastic store, whose
// members may die at any point, by meetings at the scheduler, of which all survivors get the same account.

const errandName = "gradwire: save or load, which every worker must call" // which is what a time-out prints

var errLeaderLost = errors.New("the worker that led it has departed")

// together runs work on every member after a barrier, and again with another leader if that one departs.
// A replacement that has yet to join takes no part.
func (e *errand) together(work func() error) error {
	if e.observer {
		return nil
	}
	err := e.meet()
	for err == nil {
		if err = work(); !errors.Is(err, errLeaderLost) {
			break
		}
		e.leader, err = slices.Index(e.Members, e.party[0]), nil
	}
	return err
}

func (e *errand) leads() bool { return e.Rank == e.leader }

// pause is a barrier of those who are in the errand.
func (e *errand) pause() error {
	var barrier *core.Meeting
	err := e.do(func() (*core.Request, error) {
		barrier = e.barrierAmong(e.party)
		return &barrier.Request, nil
	})
	if barrier != nil && barrier.Nodes != nil {
		e.party = barrier.Nodes
	}
	return err
}

// meet is a barrier with one outcome: a failure that it reports to any member ends the errand for all.
func (e *errand) meet() error {
	earlier := e.pause()
	failed, err := e.findFailed(earlier != nil)
	if err != nil || failed < 0 {
		return cmp.Or(earlier, err)
	}
	if _, err = e.share(failed, earlier, nil); errors.Is(err, errLeaderLost) {
		return e.meet()
	}
	return fmt.Errorf("the %s did nothing, because of an earlier failure on rank %d: %w", e.verb, e.Members[failed], err)
}

// findFailed returns the last member that has failed, or -1.
func (e *errand) findFailed(failed bool) (int, error) {
	last := []int64{-1}
	if !e.Elastic {
		if failed {
			last[0] = int64(e.Rank)
		}
		value := []tensor.Tensor{{Spec: tensor.Spec{DType: tensor.Int64}, Data: tensor.BytesOf(last)}}
		err := e.collect(collective.Call{Kind: collective.AllReduce, Op: reduce.Max, Inputs: value, Outputs: value})
		return int(last[0]), err
	}
	shares, err := e.exchange(wire.Fields(nil).Bool(failed))
	for i, share := range shares {
		if reader := wire.Read(share); reader.Bool() {
			last[0] = int64(slices.Index(e.Members, e.party[i]))
		}
	}
	if err == nil {
		e.leader = slices.Index(e.Members, e.party[0])
	}
	return int(last[0]), err
}

// exchange leaves in the party those who came, and returns what each brought.
func (e *errand) exchange(own []byte) ([][]byte, error) {
	var meeting *core.Meeting
	err := e.do(func() (*core.Request, error) {
		meeting = e.Meet(e.verb, core.Arrival{Name: errandName, Step: e.step, Among: e.party, Share: own})
		return &meeting.Request, nil
	})
	if err != nil {
		return nil, err
	}
	e.party = meeting.Nodes
	return meeting.Shares, nil
}

// share gives every member root's outcome, and its message if it succeeded.
func (e *errand) share(root int, outcome error, message wire.Fields) (*wire.Reader, error) {
	var data []byte
	if e.Rank == root {
		data = append(wire.Fields(nil).Text(e.verb).Failure(outcome), message...)
	}
	data, err := e.spread(root, data)
	if err != nil {
		return nil, err
	}
	reader := wire.Read(data)
	if verb := reader.Text(); verb != e.verb {
		failure := status.Errorf(status.Mismatch, "rank %d called %s, but rank %d called %s", e.Members[root], verb, e.Members[e.Rank], e.verb)
		e.Abort(failure.Error())
		return nil, failure
	}
	return &reader, reader.Failure()
}

func (e *errand) spread(root int, data []byte) ([]byte, error) {
	if e.Elastic {
		shares, err := e.exchange(data)
		if at := slices.Index(e.party, e.Members[root]); err == nil && at >= 0 {
			return shares[at], nil
		}
		return nil, cmp.Or(err, errLeaderLost)
	}
	length := []int64{int64(len(data))}
	if err := e.broadcast(root, tensor.BytesOf(length)); err != nil {
		return nil, err
	}
	if e.Rank != root {
		data = make([]byte, length[0])
	}
	return data, e.broadcast(root, data)
}

func (e *errand) broadcast(root int, data []byte) error {
	call := collective.Call{Kind: collective.Broadcast, Root: root, Outputs: []tensor.Tensor{byteTensor(data)}}
	if e.Rank == root {
		call.Inputs = call.Outputs
	}
	return e.collect(call)
}

func (e *errand) collect(call collective.Call) error {
	call.Name = errandName
	return e.do(func() (*core.Request, error) { return e.collectives.Start(&call) })
}

// transfer moves data between two members. Every member calls it, and the rest ignore data.
func (e *errand) transfer(from, to int, data []byte) error {
	call := collective.Call{Kind: collective.AllToAll}
	for range e.Members {
		call.Inputs, call.Outputs = append(call.Inputs, byteTensor(nil)), append(call.Outputs, byteTensor(nil))
	}
	switch e.Rank {
	case from:
		call.Inputs[to] = byteTensor(data)
	case to:
		call.Outputs[from] = byteTensor(data)
	}
	return e.collect(call)
}

func byteTensor(data []byte) tensor.Tensor {
	return tensor.Tensor{Spec: tensor.Spec{DType: tensor.Uint8, Shape: []int64{int64(len(data))}}, Data: data}
}
