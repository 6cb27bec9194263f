package kvstore

import (
	"cmp"
	"context"
	"fmt"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
)

// errand is a series of requests, such as a save, that a goroutine makes while the store takes no others.
type errand struct {
	*Store
	ctx     context.Context
	verb    string
	staging []byte
}

// verbTableInfo alone lets other calls go on, since it is for watching a job that trains, and moves no data.
const verbTableInfo = "table_info"

func (s *Store) runErrand(verb string, work func(*errand) error) (*core.Task, error) {
	exclusive := verb != verbTableInfo
	err := s.locked(func() error {
		err := s.checkKeyed()
		if err == nil && exclusive {
			s.errand = verb
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	task := core.NewTask(func() {
		if ctx.Err() == nil {
			s.Abort("its " + verb + " was cancelled")
			cancel()
		}
	})
	end := func(outcome error) {
		cancel()
		if exclusive {
			s.Node.Engine.Do(func() { s.errand = "" })
		}
		task.Complete(outcome)
	}
	status.Go(func(err error) {
		s.Abort(err.Error())
		end(err)
	}, func() { end(work(&errand{Store: s, ctx: ctx, verb: verb})) })
	return task, nil
}

// do makes one request, if begin returns one, and waits for it.
func (e *errand) do(begin func() (*core.Request, error)) (err error) {
	var request *core.Request
	e.Node.Engine.Do(func() {
		if err = e.Usable(); err == nil {
			request, err = begin()
		}
	})
	if request == nil {
		return err
	}
	request.Wait(engine.Forever)
	return request.Result()
}

// meet is a barrier with one outcome: a failure that it reports to any member ends the errand for all.
func (e *errand) meet() error {
	earlier, failed := e.do(e.barrier), []int64{-1}
	if earlier != nil {
		failed[0] = int64(e.Rank)
	}
	last := []tensor.Tensor{{Spec: tensor.Spec{DType: tensor.Int64}, Data: tensor.BytesOf(failed)}}
	err := e.collect(collective.Call{Kind: collective.AllReduce, Op: reduce.Max, Inputs: last, Outputs: last})
	if err != nil || failed[0] < 0 {
		return cmp.Or(earlier, err)
	}
	_, err = e.share(int(failed[0]), earlier, nil)
	return fmt.Errorf("the %s did nothing, because of an earlier failure on rank %d: %w", e.verb, e.Members[failed[0]], err)
}

// share gives every member root's outcome, and its message if it succeeded.
func (e *errand) share(root int, outcome error, message wire.Fields) (*wire.Reader, error) {
	data := []byte(append(wire.Fields(nil).Text(e.verb).Failure(outcome), message...))
	length := []int64{int64(len(data))}
	if err := e.broadcast(root, tensor.BytesOf(length)); err != nil {
		return nil, err
	}
	if e.Rank != root {
		data = make([]byte, length[0])
	}
	if err := e.broadcast(root, data); err != nil {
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

func (e *errand) broadcast(root int, data []byte) error {
	call := collective.Call{Kind: collective.Broadcast, Root: root, Outputs: []tensor.Tensor{byteTensor(data)}}
	if e.Rank == root {
		call.Inputs = call.Outputs
	}
	return e.collect(call)
}

func (e *errand) collect(call collective.Call) error {
	// The name is what a time-out prints.
	call.Name = "gradwire: save or load, which every worker must call"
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

// stage is memory for one batch, which is valid until the next.
func (e *errand) stage(bytes int) []byte {
	if cap(e.staging) < bytes {
		e.staging = make([]byte, bytes)
	}
	return e.staging[:bytes]
}
