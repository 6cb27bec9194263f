package worker

import (
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// Barrier completes this worker's earlier requests, then waits for all members.
func (s *Store) Barrier() (*node.Request, error) { return s.submit(s.barrier) }

func (s *Store) barrier() (*node.Request, error) {
	switch {
	case s.options.Name != "":
		return s.collectives.Barrier(), nil
	case s.observing():
		alone := &milestone{name: "barrier"}
		s.Begin(&alone.Request, alone)
		alone.AfterEarlier(func() { alone.Complete(s.UnobservedFailure()) })
		return &alone.Request, nil
	}
	s.skipUnpushed()
	return &s.beginBarrier(node.Arrival{}).Request, nil
}

func (s *Store) beginBarrier(arrival node.Arrival) *node.Meeting {
	s.barriers++
	arrival.Step = s.step
	arrival.LastWait = s.awaitVotes
	if s.Replicated() {
		arrival.Fence = s.fence
	}
	return s.Customer.Barrier(arrival)
}

// awaitVotes lets a barrier report a round that a table's parts are still voting on, or fetching rows for.
// A request to the table's coordinator takes its turn behind that round.
func (s *Store) awaitVotes(done func()) {
	remaining := 1
	count := func(error) {
		remaining--
		if remaining == 0 {
			done()
		}
	}
	for _, key := range s.voting {
		if key.usable() {
			remaining++
			q := s.beginQuery("barrier", nil)
			q.Aside = true
			q.askPart(&key.channels[0], new(protocol.Describe))
			q.Then(count)
		}
	}
	count(nil)
}

// milestone is a request that waits for this worker's own earlier calls.
type milestone struct {
	node.Request
	name    string
	servers []int
}

func (m *milestone) Describe() string { return m.name }
func (m *milestone) Awaited() []int   { return m.servers }

// fetch can be withdrawn, since it sends nothing.
type fetch struct{ milestone }

func (*fetch) Withdraw() bool { return true }

// SendBarrier ends this worker's step, and completes once the servers have its pushes.
func (s *Store) SendBarrier() (*node.Request, error) {
	return s.contribute(func() (*node.Request, error) {
		if s.clipper.deepest() > protocol.MaxOpenRounds {
			s.skipUnpushed() // The step's end goes after its pushes, and the last of those needs the first's norm.
		}
		m := &milestone{name: "send_barrier", servers: s.servers()}
		s.Begin(&m.Request, m)
		if !s.async() {
			s.step++
			s.measure()
		}
		ended, writing := s.step, s.writing.join()
		// Earlier pulls must have gone too: a server that has not seen one lets later rounds change its value.
		s.sending.after(func() {
			if !s.async() {
				s.endStep(ended)
			}
			if passed := func() { m.Complete(nil) }; s.Replicated() {
				s.fence(false, passed)
			} else {
				s.FenceServers(passed)
			}
			writing.leave()
		})
		return &m.Request, nil
	})
}

// FetchBarrier completes once this worker's earlier pulls have.
func (s *Store) FetchBarrier() (*node.Request, error) {
	return s.submit(func() (*node.Request, error) {
		if err := s.checkEarlier("fetch_barrier", nil); err != nil {
			return nil, err
		}
		f := &fetch{milestone{name: "fetch_barrier"}}
		s.Begin(&f.Request, f)
		s.pulling.after(func() {
			if !f.Completed() {
				f.Complete(s.UnobservedFailure())
			}
		})
		return &f.Request, nil
	})
}
