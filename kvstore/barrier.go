package kvstore

import (
	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// Barrier completes this worker's earlier requests, then waits for all members.
func (s *Store) Barrier() (*core.Request, error) { return s.submit(s.barrier) }

func (s *Store) barrier() (*core.Request, error) {
	switch {
	case s.options.Name != "":
		return s.collectives.Barrier(), nil
	case s.observing():
		alone := &milestone{name: "barrier"}
		s.Begin(&alone.Request, alone)
		alone.AfterEarlier(func() { alone.Complete(s.UnobservedFailure()) })
		return &alone.Request, nil
	}
	return &s.barrierAmong(nil).Request, nil
}

func (s *Store) barrierAmong(nodes []int) *core.Meeting {
	s.barriers++
	return s.Customer.Barrier(s.step, nodes)
}

// milestone is a request that waits for this worker's own earlier calls.
type milestone struct {
	core.Request
	name    string
	servers []int
}

func (m *milestone) Describe() string { return m.name }
func (m *milestone) Awaited() []int   { return m.servers }

// fetch can be withdrawn, since it sends nothing.
type fetch struct{ milestone }

func (*fetch) Withdraw() bool { return true }

// SendBarrier ends this worker's step, and completes once the servers have its pushes.
func (s *Store) SendBarrier() (*core.Request, error) {
	return s.contribute(func() (*core.Request, error) {
		m := &milestone{name: "send_barrier", servers: s.Servers}
		s.Begin(&m.Request, m)
		if !s.async() {
			s.step++
		}
		ended, writing := s.step, s.writing.join()
		// Earlier pulls must have gone too: a server that has not seen one lets later rounds change its value.
		s.sending.after(func() {
			for server := 0; server < len(s.Servers) && !s.async(); server++ {
				frame := wire.Frame{Header: s.header(protocol.EndStep, 0)}
				frame.Step = ended
				s.server(server).Post(&frame)
			}
			s.FenceServers(func() { m.Complete(nil) })
			writing.leave()
		})
		return &m.Request, nil
	})
}

// FetchBarrier completes once this worker's earlier pulls have.
func (s *Store) FetchBarrier() (*core.Request, error) {
	return s.submit(func() (*core.Request, error) {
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
