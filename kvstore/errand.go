package kvstore

import (
	"cmp"
	"context"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
)

// errand is a series of requests, such as a save, that a goroutine makes while the store takes no others.
type errand struct {
	*Store
	ctx  context.Context
	verb string
	// earlier is an unreported failure that one of its barriers met. The other members go on, so this one must too.
	earlier error
	staging []byte
}

func (s *Store) runErrand(verb string, work func(*errand) error) (*core.Task, error) {
	err := s.locked(func() error {
		err := s.checkKeyed()
		if err == nil {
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
		s.Node.Engine.Do(func() { s.errand = "" })
		task.Complete(outcome)
	}
	status.Go(func(err error) {
		s.Abort(err.Error())
		end(err)
	}, func() {
		e := &errand{Store: s, ctx: ctx, verb: verb}
		err := work(e)
		end(cmp.Or(err, e.earlier))
	})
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

func (e *errand) meet() error {
	e.earlier = cmp.Or(e.earlier, e.do(e.barrier))
	return e.do(func() (*core.Request, error) { return nil, nil })
}

// share gives every member member 0's outcome, and its message if it succeeded.
func (e *errand) share(outcome error, message wire.Fields) (*wire.Reader, error) {
	data := []byte(append(wire.Fields(nil).Text(e.verb).Failure(outcome), message...))
	length := []int64{int64(len(data))}
	if err := e.broadcast(tensor.BytesOf(length)); err != nil {
		return nil, err
	}
	if e.Rank > 0 {
		data = make([]byte, length[0])
	}
	if err := e.broadcast(data); err != nil {
		return nil, err
	}
	reader := wire.Read(data)
	if verb := reader.Text(); verb != e.verb {
		failure := status.Errorf(status.Mismatch, "rank %d called %s, but rank %d called %s", e.Members[0], verb, e.Members[e.Rank], e.verb)
		e.Abort(failure.Error())
		return nil, failure
	}
	return &reader, reader.Failure()
}

func (e *errand) broadcast(data []byte) error {
	// The name is what a time-out prints.
	call := collective.Call{Kind: collective.Broadcast, Name: "gradwire: save or load, which every worker must call", Outputs: []tensor.Tensor{
		{Spec: tensor.Spec{DType: tensor.Uint8, Shape: []int64{int64(len(data))}}, Data: data},
	}}
	if e.Rank == 0 {
		call.Inputs = call.Outputs
	}
	return e.do(func() (*core.Request, error) { return e.collectives.Start(&call) })
}
