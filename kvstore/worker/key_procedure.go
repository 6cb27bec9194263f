package worker

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
)

// keyProcedure is a procedure on one key that needs no other member, such as a read of its optimizer state. It runs after this
// worker's earlier requests. Later calls on that key start when it has ended, and calls on other keys go on.
type keyProcedure struct {
	*procedure
	name Key
	key  *entry
	step uint32
	// pending stands for the procedure among the store's requests, so that barriers and later procedures wait for it.
	pending milestone
	held    []*access
	// sending keeps the end of the step from overtaking the procedure.
	sending *batch
}

// intent says what a keyProcedure may do.
type intent int

const (
	// watching holds no call up, and so may see the key change.
	watching intent = iota
	reading
	// writing fails the store if it is cancelled once it has begun, since a part may have been written.
	writing
)

func (s *Store) runOnKey(verb string, kind intent, key Key, work func(*keyProcedure) error) (*node.Task, error) {
	ctx, cancel := context.WithCancel(context.Background())
	p := &keyProcedure{procedure: s.newProcedure(ctx, verb), pending: milestone{name: verb}}
	p.name = key
	p.name.Name = strings.Clone(key.Name) // which is the caller's memory
	earlier := &milestone{name: verb}
	err := s.locked(func() (err error) {
		if p.key, err = s.entry(key); err != nil {
			return err
		}
		if err := s.checkEarlier(verb, p.key); err != nil {
			return err
		}
		s.Begin(&earlier.Request, earlier)
		earlier.AfterEarlier(func() { earlier.Complete(nil) })
		s.Begin(&p.pending.Request, &p.pending)
		p.pending.servers = s.servers()
		p.step = s.step
		if kind != watching {
			p.sending = s.sending.join()
			p.key.procedure = p
			s.holding = append(s.holding, p)
		}
		return nil
	})
	if err != nil {
		cancel()
		return nil, err
	}
	var task *node.Task
	task = node.NewTask(func() {
		// Under the lock, so that the caller's memory is not in use when this returns.
		begun := false
		s.Node.Loop.Do(func() {
			cancel()
			begun = earlier.Completed() && !p.pending.Completed()
		})
		if kind == writing && begun {
			s.Abort("its " + verb + " was cancelled")
		}
		task.Complete(errCancelled(verb))
	})
	end := func(outcome error) {
		s.Node.Loop.Do(func() {
			p.release()
			p.pending.Complete(nil)
		})
		task.Complete(outcome)
		cancel()
	}
	s.goProcedure(end, func() error {
		earlier.Wait(loop.Forever)
		if err := cmp.Or(earlier.Result(), p.borrow(func() {})); err != nil {
			return err
		}
		return work(p)
	})
	return task, nil
}

// release starts the calls that waited for the procedure. It may be called again.
func (p *keyProcedure) release() {
	p.store.holding = slices.DeleteFunc(p.store.holding, func(other *keyProcedure) bool { return other == p })
	if p.key.procedure == p {
		p.key.procedure = nil
	}
	held, sending := p.held, p.sending
	p.held, p.sending = nil, nil
	if p.store.abandoned {
		return
	}
	for _, a := range held {
		a.startOncePlaced()
	}
	sending.leave()
}

// borrow runs use under the lock, unless a cancel or a close has given the caller's memory back.
func (p *keyProcedure) borrow(use func()) error {
	return p.locked(func() error {
		if p.ctx.Err() != nil {
			return errCancelled(p.verb)
		}
		use()
		return nil
	})
}

// awaitRounds returns once every server has applied the round of this worker's last push. No later round can then
// begin to change the key, so the procedure sees one state of it.
func (p *keyProcedure) awaitRounds() error {
	if p.key.HasRows() {
		return p.pullRows(nil, nil)
	}
	return p.do(func() (*node.Request, error) {
		if p.key.async() || p.key.pulled == p.key.upcoming(p.step) {
			return nil, nil
		}
		// A procedure's pull of the whole value is discarded, so it needs no memory.
		return p.store.start(&call{verb: verbPull, procedure: p}, []Key{p.name}, nil, []tensor.Tensor{{Spec: p.key.Spec}})
	})
}

func (p *keyProcedure) pullRows(ids []int64, into []byte) error {
	return p.do(func() (*node.Request, error) {
		count := int64(len(ids))
		asked := []tensor.Tensor{{Spec: tensor.Spec{DType: tensor.Int64, Shape: []int64{count}}, Data: tensor.BytesOf(ids)}}
		out := tensor.Tensor{Spec: tensor.Spec{DType: p.key.Spec.DType, Shape: []int64{count, p.key.Spec.Shape[1]}}, Data: into}
		return p.store.start(&call{verb: verbPullRows, ids: asked, procedure: p}, []Key{p.name}, nil, []tensor.Tensor{out})
	})
}
