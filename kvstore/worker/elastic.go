package worker

import (
	"cmp"

	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// observing reports whether this is a replacement that has yet to join, and so that nobody waits for.
func (s *Store) observing() bool { return s.Elastic && !s.joined && s.Node.IsReplacement(s.Node.ID) }

// Join makes a replacement a member, in the two phases that rounds.Membership describes. Other calls wait for it.
func (s *Store) Join() (task *node.Task, err error) {
	task = node.NewTask(func() {
		if !task.Wait(0) {
			s.Abort("its join was cancelled")
		}
	})
	return task, s.locked(func() error {
		if err := s.checkKeyed(); err != nil {
			return err
		}
		if !s.observing() {
			task.Complete(nil)
			return nil
		}
		ended := make(chan struct{})
		j := &joining{store: s, exclusion: exclusion{"join", ended, ended}, ended: ended, task: task}
		s.exclusion = &j.exclusion
		j.reserveOnServers(j.reserveAtScheduler)
		s.Node.Loop.Wake()
		return nil
	})
}

// joining is a Join in progress. step is the first that has begun nowhere, as far as it has asked.
type joining struct {
	store     *Store
	exclusion exclusion
	ended     chan struct{}
	task      *node.Task
	step      uint32
	// epoch is the one in which the loops reserved.
	epoch uint16
}

// then goes on with next once the request has succeeded.
func (j *joining) then(request *node.Request, next func()) {
	request.Then(func(err error) {
		if failure := cmp.Or(err, j.store.Usable()); failure != nil {
			j.end(failure)
		} else {
			next()
		}
	})
}

func (j *joining) reserveOnServers(next func()) {
	s := j.store
	reserving := &milestone{name: "join", servers: s.servers()}
	s.Begin(&reserving.Request, reserving)
	take := func(reply protocol.Message) error {
		reserved, expected := reply.(*protocol.Reserved)
		if !expected {
			return wire.Malformed("a reservation got a reply of type %T", reply)
		}
		j.step = max(j.step, reserved.Step)
		return nil
	}
	s.callRoll(&rollCall{message: new(protocol.Reserve), take: take, done: func() {
		j.epoch = s.links.routes.Epoch
		reserving.Complete(nil)
	}})
	j.then(&reserving.Request, next)
}

func (j *joining) reserveAtScheduler() {
	reservation := j.store.Reserve()
	j.then(&reservation.Request, func() {
		j.step = max(j.step, reservation.Step)
		j.admit()
	})
}

func (j *joining) admit() {
	s, step := j.store, j.step
	if s.links.routes.Epoch != j.epoch {
		j.reserveOnServers(j.admit) // The loops have forgotten.
		return
	}
	s.recovery.from = step
	if s.async() {
		step = 0 // Such a store is in step 0 for ever.
	}
	s.links.postToEveryLoop(protocol.Address{}, &protocol.Admit{Step: step})
	s.step = step
	s.measure()
	s.joined = true
	j.then(s.Admit(step), func() { j.end(nil) })
}

func (j *joining) end(outcome error) {
	if j.store.exclusion == &j.exclusion {
		j.store.exclusion = nil
	}
	close(j.ended)
	j.task.Complete(outcome)
}

// contribute is submit for a call that only a member may make. It blocks while a replacement joins.
func (s *Store) contribute(begin func() (*node.Request, error)) (*node.Request, error) {
	for {
		observing := false
		request, err := s.submit(func() (*node.Request, error) {
			observing = s.observing()
			if observing {
				return nil, nil
			}
			return begin()
		})
		if !observing {
			return request, err
		}
		task, err := s.Join()
		if err != nil {
			return nil, err
		}
		task.Wait(loop.Forever)
		if err := task.Result(); err != nil {
			return nil, err
		}
	}
}

// Membership is a worker's view of its store's members.
type Membership struct {
	Elastic     bool   `json:"elastic"`
	Replacement bool   `json:"replacement"`
	Joined      bool   `json:"joined"`
	Step        uint32 `json:"step"`
	Present     []int  `json:"present"`
}

// Membership also answers for a store that has failed.
func (s *Store) Membership() (view Membership, err error) {
	if _, err := s.Position(); err != nil {
		return view, err
	}
	s.Node.Loop.Do(func() {
		view = Membership{Elastic: s.Elastic, Replacement: s.Node.IsReplacement(s.Node.ID), Joined: !s.observing(), Step: s.step, Present: []int{}}
		for position, node := range s.Members {
			if !s.Node.Vacated(s.Group, node) {
				view.Present = append(view.Present, position)
			}
		}
	})
	return view, nil
}
