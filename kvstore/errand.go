package kvstore

import (
	"context"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/status"
)

// errand is a series of requests, such as a save, that a goroutine makes while the store takes no others.
type errand struct {
	*Store
	ctx     context.Context
	verb    string
	staging []byte

	observer bool
	// leader is the member that opens the folder. In an elastic store, party is the nodes that are still taking part.
	leader int
	party  []int
}

// verbTableInfo alone lets other calls go on, since it is for watching a job that trains, and moves no data.
const verbTableInfo = "table_info"

func (s *Store) runErrand(verb string, work func(*errand) error) (*core.Task, error) {
	exclusive, observer := verb != verbTableInfo, false
	err := s.locked(func() error {
		err := s.checkKeyed()
		observer = s.observing()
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
	}, func() { end(work(&errand{Store: s, ctx: ctx, verb: verb, observer: observer})) })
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

// stage is memory for one batch, which is valid until the next.
func (e *errand) stage(bytes int) []byte {
	if cap(e.staging) < bytes {
		e.staging = make([]byte, bytes)
	}
	return e.staging[:bytes]
}
