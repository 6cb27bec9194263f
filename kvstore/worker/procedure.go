package worker

import (
	"cmp"
	"context"
	"time"

	"github.com/gradwire/gradwire/core/base/signals"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/snapshot"
)

// procedure is a series of requests, such as a save, that a goroutine makes. Its methods take the lock themselves.
type procedure struct {
	store  *Store
	ctx    context.Context
	verb   string
	stream snapshot.Stream
	// background is set for one that runs beside the store's other calls, and that a close waits for.
	background bool
}

func (s *Store) newProcedure(ctx context.Context, verb string) *procedure {
	p := &procedure{store: s, ctx: ctx, verb: verb}
	p.stream.Servers = p
	return p
}

// locked runs work under the lock, if the store takes requests.
func (p *procedure) locked(work func() error) (err error) {
	p.store.Node.Loop.Do(func() {
		if !p.background || p.store.abandoned || p.store.Failure() != nil {
			err = cmp.Or(p.store.Usable(), p.store.Failure())
		}
		if err == nil {
			err = work()
		}
	})
	return err
}

// do makes one request, if begin returns one, and waits for it.
func (p *procedure) do(begin func() (*node.Request, error)) error {
	var request *node.Request
	err := p.locked(func() (err error) {
		request, err = begin()
		return err
	})
	if request == nil {
		return err
	}
	request.Wait(loop.Forever)
	return request.Result()
}

// Ask implements snapshot.Servers.
func (p *procedure) Ask(key *protocol.Layout, requests []snapshot.Request, take func(int, protocol.Message) error) error {
	return p.do(func() (*node.Request, error) {
		if len(requests) == 0 {
			return nil, nil
		}
		q := p.store.beginQuery(p.verb+" of key "+key.Name, take)
		for _, request := range requests {
			q.askPart(&p.store.placed[key.ID].channels[request.Part], request.Message)
		}
		return &q.Request, nil
	})
}

// Tell implements snapshot.Servers.
func (p *procedure) Tell(key *protocol.Layout, requests []snapshot.Request) error {
	return p.locked(func() error {
		for _, request := range requests {
			p.store.placed[key.ID].channels[request.Part].post(request.Message)
		}
		return nil
	})
}

// Start implements snapshot.Starter.
func (p *procedure) Start(calls []snapshot.Call, take func(int, protocol.Message) error) (wait func() error, err error) {
	q := new(query)
	err = p.locked(func() error {
		q.begin(p.store, p.verb+" of key "+calls[0].Key.Name, take)
		q.Aside = true
		for _, next := range calls {
			q.askPart(&p.store.placed[next.Key.ID].channels[next.Part], next.Message)
		}
		return nil
	})
	return func() error {
		q.Wait(loop.Forever)
		return q.Result()
	}, err
}

// NodeOf implements snapshot.Starter.
func (p *procedure) NodeOf(key *protocol.Layout, part int) (id int) {
	_ = p.locked(func() error { // A store that has failed refuses the requests too.
		id = p.store.placed[key.ID].channels[part].peer.ID
		return nil
	})
	return id
}

// exclusion keeps the store's other calls waiting while a procedure has the whole store.
type exclusion struct {
	verb string
	// stopping is closed when the procedure is cancelled, or after it has ended.
	stopping, ended <-chan struct{}
}

// await returns once the store is worth trying again. It needs no lock.
func (x *exclusion) await(label string) error {
	signals.Await(x.stopping, loop.Forever)
	if signals.Await(x.ended, windDown) {
		return nil
	}
	return status.Errorf(status.Argument, "%s is still in a %s that was interrupted, since other workers have yet to reach or finish it; "+
		"call %s again, which waits for them, or close the store", label, x.verb, x.verb)
}

// windDown is how long a caller waits for an interrupted save to end, before it is left to end by itself.
const windDown = 500 * time.Millisecond

// verbSave alone can be cancelled without failing the store, since it changes nothing there.
const verbSave = "save"

// runExclusive starts a procedure that has the whole store. It takes its turn behind an earlier one.
func (s *Store) runExclusive(verb string, work func(*procedure) error) (*node.Task, error) {
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan struct{})
	own := &exclusion{verb, ctx.Done(), ended}
	var earlier *exclusion
	var err error
	s.Node.Loop.Do(func() {
		err = cmp.Or(s.Usable(), s.checkKeyed())
		if err == nil {
			earlier, s.exclusion = s.exclusion, own
		}
	})
	if err != nil {
		cancel()
		return nil, err
	}
	var task *node.Task
	task = node.NewTask(func() {
		if task.Wait(0) {
			return
		}
		if verb != verbSave {
			s.Abort("its " + verb + " was cancelled")
			cancel()
			return
		}
		cancel()
		if !task.Wait(windDown) {
			task.Complete(errCancelled(verb))
		}
	})
	end := func(outcome error) {
		s.Node.Loop.Do(func() {
			if s.exclusion == own {
				s.exclusion = nil
			}
		})
		close(ended)
		task.Complete(outcome)
		cancel()
	}
	s.goProcedure(end, func() error {
		if earlier != nil {
			<-earlier.ended
		}
		if ctx.Err() != nil {
			return errCancelled(verb)
		}
		return work(s.newProcedure(ctx, verb))
	})
	return task, nil
}

func errCancelled(verb string) error {
	return status.Errorf(status.Cancelled, "the %s was cancelled", verb)
}

// goProcedure calls end once, also if work panics.
func (s *Store) goProcedure(end func(outcome error), work func() error) {
	s.Node.Go(func(err error) {
		s.Abort(err.Error())
		end(err)
	}, func() { end(work()) })
}
