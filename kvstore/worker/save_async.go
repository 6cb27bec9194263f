package worker

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/node"
)

// backgroundSave is a save whose snapshot is fixed, and that is being written while the store takes other calls.
// A store has one at a time. The next save or load waits for it, and so does a close.
type backgroundSave struct {
	ended chan struct{}
	// closed, if the store is closing, runs under the lock at the end.
	closed func()
}

// SaveAsync is Save in two steps. Other calls go on once fixed has completed, and written completes with the whole save.
// After fixed, cancelling written abandons the save if this member leads it, and otherwise only stops waiting.
func (s *Store) SaveAsync(directory string, incremental bool) (fixed, written *node.Task, err error) {
	ctx, cancel := context.WithCancel(context.Background())
	written = node.NewTask(func() {
		if !written.Wait(0) {
			fixed.Cancel()
			cancel()
			written.Complete(errCancelled(verbSave))
		}
	})
	var begun atomic.Bool
	fixed, err = s.runExclusive(verbSave, func(p *procedure) error {
		return together(p, func(members *lockstep) error {
			saving := newSaver(members, directory, incremental)
			if goesOn, err := saving.pause(true); !goesOn {
				return err
			}
			begun.Store(true)
			saving.leaveProcedure(ctx)
			saving.goOn(written)
			return nil
		})
	})
	if err != nil {
		cancel()
		return nil, nil, err
	}
	fixed.Watch(func() {
		if !begun.Load() {
			written.Complete(fixed.Result())
		}
	})
	return fixed, written, nil
}

// leaveProcedure readies the save to run beside the store's other calls, until ctx ends.
func (s *saver) leaveProcedure(ctx context.Context) {
	members := *s.residuals.lockstep
	members.procedure = members.store.newProcedure(ctx, verbSave)
	members.background = true
	s.residuals.lockstep, s.Servers = &members, members.procedure
	if s.Draft != nil {
		s.detach()
		s.detach = context.AfterFunc(ctx, func() { s.cancel(nil) })
	}
}

// goOn leaves the rest of the save to a goroutine.
func (s *saver) goOn(written *node.Task) {
	store, own := s.residuals.store, &backgroundSave{ended: make(chan struct{})}
	store.Node.Loop.Do(func() { store.saving = own })
	store.goProcedure(func(outcome error) {
		if outcome != nil && s.residuals.leads() {
			store.Node.Log.Warn("a save in the background has failed", "folder", s.directory, "cause", outcome)
		}
		written.Complete(outcome)
		store.Node.Loop.Do(func() {
			store.saving = nil
			if own.closed != nil && !store.abandoned {
				own.closed()
			}
		})
		close(own.ended)
	}, s.finish)
}

func (s *saver) finish() (outcome error) {
	members := s.residuals.lockstep
	if members.leads() {
		outcome = s.Write()
		s.close(outcome)
	}
	_, err := members.share(members.leader, outcome, nil)
	if !errors.Is(err, errLeaderLost) {
		return err
	}
	if slices.Index(members.store.Members, members.participants[0]) == members.store.Rank {
		s.release()
	}
	return status.Errorf(status.Resource, "cannot confirm the checkpoint: rank %d has departed while it was saving; "+
		"the folder holds either it or the earlier one, so save again", members.store.Members[members.leader])
}

// awaitSave returns once no save is being written in the background.
func (p *procedure) awaitSave() error {
	var earlier *backgroundSave
	p.store.Node.Loop.Do(func() { earlier = p.store.saving })
	if earlier == nil {
		return nil
	}
	select {
	case <-earlier.ended:
		return nil
	case <-p.ctx.Done():
		return errCancelled(p.verb)
	}
}

// afterSave is awaitSave for a close. It needs the lock.
func (s *Store) afterSave(then func()) {
	if s.saving == nil {
		then()
	} else {
		s.saving.closed = then
	}
}
