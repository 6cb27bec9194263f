package kvstore

import (
	"math"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// observing reports whether this is a replacement that has yet to join, and so that nobody waits for.
func (s *Store) observing() bool { return s.Elastic && !s.joined && s.Node.IsReplacement(s.Node.ID) }

// Join makes a replacement a member, in the two phases that round.Roll describes.
func (s *Store) Join() (*core.Task, error) {
	return s.runErrand("join", func(e *errand) error {
		if !e.observer {
			return nil
		}
		step, err := e.reserve()
		if err != nil {
			return err
		}
		return e.do(func() (*core.Request, error) {
			for server := range e.Servers {
				frame := wire.Frame{Header: e.header(protocol.Admit, 0)}
				frame.Step = step
				e.server(server).Post(&frame)
			}
			e.Admit(step)
			e.step, e.joined = step, true
			return nil, nil
		})
	})
}

// reserve returns the first step that has begun nowhere. An asynchronous store is in step 0 for ever.
func (e *errand) reserve() (step uint32, err error) {
	err = e.do(func() (*core.Request, error) {
		q := e.beginQuery(new(query), "join", func(_ *engine.Peer, fields *wire.Reader, _ *wire.Frame) error {
			step = max(step, uint32(fields.Int(math.MaxUint32)))
			return nil
		})
		for server := range e.Servers {
			q.ask(e.server(server), &wire.Frame{Header: e.header(protocol.Reserve, 0)})
		}
		return &q.Request, nil
	})
	var reservation *core.Reservation
	if err == nil {
		err = e.do(func() (*core.Request, error) {
			reservation = e.Reserve()
			return &reservation.Request, nil
		})
	}
	if err != nil || e.async() {
		return 0, err
	}
	return max(step, reservation.Step), nil
}

// contribute is submit for a call that only a member may make. It blocks while a replacement joins.
func (s *Store) contribute(begin func() (*core.Request, error)) (*core.Request, error) {
	if s.Elastic {
		if err := s.joinIfObserving(); err != nil {
			return nil, err
		}
	}
	return s.submit(begin)
}

func (s *Store) joinIfObserving() error {
	s.joining.Lock()
	defer s.joining.Unlock()
	observing := false
	if err := s.locked(func() error { observing = s.observing(); return nil }); err != nil || !observing {
		return err
	}
	task, err := s.Join()
	if err != nil {
		return err
	}
	task.Wait(engine.Forever)
	return task.Result()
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
	s.Node.Engine.Do(func() {
		view = Membership{Elastic: s.Elastic, Replacement: s.Node.IsReplacement(s.Node.ID), Joined: !s.observing(), Step: s.step, Present: []int{}}
		for position, node := range s.Members {
			if !s.Node.Vacated(s.Group, node) {
				view.Present = append(view.Present, position)
			}
		}
	})
	return view, nil
}
