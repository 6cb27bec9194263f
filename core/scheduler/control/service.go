package control

import (
	"context"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/scheduler/quorum"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

// linger is how long a dedicated scheduler goes on telling latecomers that its job's settings disagreed.
const linger = 5 * time.Second

// After the scheduler has sent news of arrivals or departures, it gathers the next for newsPause a node. A small job
// thus hears at once. longestNewsPause is well within the second that a node allows for news of a peer whose link closed.
const newsPause, longestNewsPause = 200 * time.Microsecond, 250 * time.Millisecond

// Service runs one voter of a job's scheduler: the first, or one that was recruited. It is safe for concurrent use.
type Service struct {
	// Rendezvous is the configured one, with the port that was bound.
	Rendezvous config.Rendezvous

	// Readers answers the readers that come to its ports.
	Readers *gateway.Gateway

	config  config.Config
	log     *slog.Logger
	gate    handshake.Gate
	founder bool
	// forwarded is set if the rendezvous is not an address of this host.
	forwarded bool
	// The watchers run until their context ends.
	watchers     sync.WaitGroup
	watching     context.Context
	stopWatching func()
	withdraw     func()
	close        func() error

	mutex     sync.Mutex
	file      *noticeFile           // nil unless the job meets at a file
	listeners []*transport.Listener // none for a job of one
	voter     *quorum.Voter
	// own is the session of this process, and self its ID. ownIsHere is set if its connection ends at this voter.
	own       *Connection
	self      quorum.ID
	ownIsHere bool
	peers     peers

	sessions   map[quorum.ID]*session // none unless the voter is serving
	opening    map[quorum.ID]func(*session)
	visits     map[*session]*visit
	tookOffice chan struct{} // closed and renewed each time
	gathering  bool          // news is held until a timer ends
	reached    bool          // by a socket
	replicated bool
	invited    *Invitation
	closed     bool
	failure    error
	ended      chan struct{}
	end        func()
}

func newService(settings config.Config, job handshake.JobID, voter *quorum.Voter, log *slog.Logger) *Service {
	s := &Service{
		Rendezvous: settings.Rendezvous, config: settings, log: log, voter: voter, withdraw: func() {},
		gate:     handshake.Gate{Token: settings.Token, Job: job, Timeout: handshakeTimeout, Nodes: settings.Ranks() + settings.NumServers},
		sessions: map[quorum.ID]*session{}, opening: map[quorum.ID]func(*session){}, visits: map[*session]*visit{},
		peers: newPeers(), tookOffice: make(chan struct{}), ended: make(chan struct{}),
	}
	s.Readers = gateway.New(settings, log)
	s.gate.Readers = s.Readers.Serve
	gateway.Handle(s.Readers, s.locate)
	s.watching, s.stopWatching = context.WithCancel(context.Background())
	s.end = sync.OnceFunc(func() { close(s.ended) })
	s.close = sync.OnceValue(s.shutDown)
	return s
}

// Serve starts a job's first scheduler at the configured rendezvous. host is the ID of the node that embeds it, or negative.
func Serve(settings config.Config, host int, log *slog.Logger) (*Service, error) {
	logic := scheduler.NewScheduler(settings.Size(), host)
	logic.Encryption = string(settings.Encryption)
	s := newService(settings, handshake.NewJobID(), quorum.NewFounder(logic, quorum.SegmentBytes), log)
	s.founder = true
	if settings.Alone() {
		s.listenAlone()
		return s, nil
	}
	if err := handshake.CheckJobToken(settings.Token); err != nil {
		return nil, err
	}
	if err := transport.CheckRoomFor(s.gate.Nodes, "the scheduler of this job"); err != nil {
		return nil, err
	}
	if err := s.listen(); err != nil {
		return nil, err
	}
	if host < 0 {
		s.Connect()
		s.standBy()
	}
	s.watch(s.keepTime)
	if s.file != nil && settings.Interface == "" && hostOf(s.listener().Address()) == loopback {
		defer s.watch(s.watchForKnocks)
	}
	if s.forwarded {
		s.watch(s.advertise)
	}
	s.listener().Serve(s.crashed, s.admit)
	return s, nil
}

// recruit starts the voter of a process that has a session, on a free port of an address.
func recruit(own *Connection, bound string) (*Service, error) {
	listener, err := transport.Listen("tcp", net.JoinHostPort(bound, "0"))
	if err != nil {
		return nil, status.Errorf(status.Resource, "cannot listen for the scheduler's other voters: %v", transport.ExplainLimit(err))
	}
	s := newService(own.settings, own.Job, quorum.NewRecruit(own.id, quorum.SegmentBytes), own.log)
	s.own = own
	s.self = own.id
	s.listeners = []*transport.Listener{listener}
	s.withdraw = own.seated()
	s.step(s.beginReplication)
	listener.Serve(s.crashed, s.admit)
	return s, nil
}

func (s *Service) watch(work func(context.Context)) {
	s.watchers.Add(1)
	status.Go(s.crashed, func() {
		defer s.watchers.Done()
		work(s.watching)
	})
}

// Connect gives the process of the first scheduler its connection, which needs no socket.
func (s *Service) Connect() *Connection {
	near, far := net.Pipe()
	way, voters := route{token: s.config.Token, job: s.gate.Job}, new(directory)
	var connection *Connection
	s.step(func() {
		if s.replicated {
			return
		}
		if len(s.listeners) > 0 {
			voters.home = hostOf(s.listener().Address())
		}
		s.open("", func(opened *session) {
			if opened == nil {
				return
			}
			way.session = uint64(opened.id)
			connection = newConnection(s.config, way, voters)
			s.own = connection
			s.self = opened.id
			s.ownIsHere = true
			s.voter.Seat(s.self, s.address())
			opened.attach(far, 0)
		})
	})
	if connection == nil {
		_ = far.Close()
		connection = newConnection(s.config, way, voters)
	}
	connection.LocalHost = voters.home
	connection.seat = s
	connection.founder = true
	connection.attach(near, 0)
	return connection
}

// step runs one event and performs what it caused. It does nothing, and returns false, once the service is closed.
func (s *Service) step(event func()) bool {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.closed || s.invited != nil {
		return false
	}
	event()
	s.performAll()
	s.paceNews()
	if ended, failure := s.voter.Scheduler().Outcome(); ended && !s.replicated {
		if s.config.Role == config.Scheduler && status.CodeOf(failure) == status.Config {
			s.failure = failure
			time.AfterFunc(linger, s.end)
		} else {
			s.finish(failure)
		}
	}
	return true
}

func (s *Service) jobEnded() bool {
	ended, _ := s.voter.Scheduler().Outcome()
	return ended
}

func (s *Service) performAll() {
	for _, effect := range s.voter.Drain() {
		switch effect := effect.(type) {
		case quorum.Packet:
			s.sendPacket(effect)
		case quorum.Reconfigured:
			s.reconfigured(effect.Membership)
		case quorum.Serving:
			s.takeOffice(effect.Sessions)
		case quorum.Deposed:
			s.log.Info("no longer leads the scheduler")
			s.abandonSessions()
		case quorum.Opened:
			s.opened(effect.Session)
		case quorum.Confirmed:
			if from := s.sessions[effect.Session]; from != nil {
				from.confirm(effect.Count)
			}
		case quorum.Output:
			s.deliver(effect)
		case quorum.Ended:
			s.forget(effect.Session, effect.Cause)
		}
	}
}

func (s *Service) paceNews() {
	if s.gathering || !s.voter.Serving() || !s.voter.Scheduler().HasNews() || s.replicated && s.jobEnded() {
		return
	}
	s.voter.Flush()
	s.performAll()
	s.gathering = true
	pause := min(time.Duration(s.gate.Nodes)*newsPause, longestNewsPause)
	time.AfterFunc(pause, func() {
		status.Go(s.crashed, func() { s.step(func() { s.gathering = false }) })
	})
}

// finish runs under the mutex.
func (s *Service) finish(failure error) {
	s.failure = failure
	s.end()
}

// crashed also fails the process's own session, so that a node does not go on with a broken voter.
func (s *Service) crashed(failure error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.finish(failure)
	if s.own != nil {
		s.own.fail(failure)
	}
}

// OnClose has Close call withdraw, or calls it now if it is too late for that.
func (s *Service) OnClose(withdraw func()) {
	if !s.step(func() { s.withdraw = withdraw }) {
		withdraw()
	}
}

// Expire ends the job if it has not formed by its deadline.
func (s *Service) Expire() {
	s.step(func() {
		s.voter.Direct(func(logic *scheduler.Scheduler) { logic.Abort(JoinTimeout(s.config, logic.Missing())) })
	})
}

// Ended is closed when a dedicated scheduler's job has ended, or it has an Invitation.
func (s *Service) Ended() <-chan struct{} { return s.ended }

// Close stops the voter, and returns the job's failure. The only voter first sends what it had queued.
// One of several first waits for a successor.
func (s *Service) Close() error { return s.close() }

func (s *Service) shutDown() error {
	var handsOver bool
	s.step(func() { handsOver = s.replicated && !s.jobEnded() })
	if handsOver {
		s.retire()
		s.step(func() { handsOver = !s.jobEnded() })
	}
	if handsOver {
		s.own.Channel.Close()
	}
	last, failure := s.closeSessions()
	if s.own != nil {
		s.own.Channel.Close()
	}
	// The ports close last: a node whose connection drops now must still be able to fetch its last messages.
	s.stopWatching()
	s.peers.close()
	s.watchers.Wait()
	s.withdraw()
	if s.file != nil && last {
		s.file.withdraw()
	} else if s.file != nil {
		s.file.unlock()
	}
	for _, listener := range s.listeners {
		listener.Close()
	}
	s.gate.Close()
	s.Readers.Close()
	return failure
}

// closeSessions reports whether the job's scheduler ends with this voter.
func (s *Service) closeSessions() (last bool, failure error) {
	var closing sync.WaitGroup
	defer closing.Wait()
	s.mutex.Lock()
	defer s.mutex.Unlock()
	last = !s.replicated || s.jobEnded() && s.ownIsHere
	switch {
	case !last:
		s.abandonSessions() // they are another voter's
	case !s.replicated && s.failure == nil && s.invited == nil: // the news may say why its host is stopping
		s.voter.Flush()
		s.performAll()
	}
	s.closed = true
	s.failOpenings()
	for _, open := range s.sessions {
		s.endVisit(open)
		closing.Go(open.Close)
	}
	return last, s.failure
}
