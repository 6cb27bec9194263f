package control

import (
	"context"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

// linger is how long a dedicated scheduler goes on telling latecomers that its job's settings disagreed.
const linger = 5 * time.Second

// After the scheduler has sent news of arrivals or departures, it gathers the next for newsPause a node. A small job
// thus hears at once. longestNewsPause is well within the second that a node allows for news of a peer whose link closed.
const newsPause, longestNewsPause = 200 * time.Microsecond, 250 * time.Millisecond

// Service runs a job's scheduler. It is safe for concurrent use.
type Service struct {
	// Rendezvous is the configured one, with the port that was bound.
	Rendezvous config.Rendezvous

	config config.Config
	log    *slog.Logger
	gate   handshake.Gate
	file   *noticeFile // nil unless the job meets at a file
	// forwarded is set if the rendezvous is not an address of this host.
	forwarded bool
	// stopWatching returns once listeners and file can change no more.
	stopWatching func()

	mutex         sync.Mutex
	listeners     []*transport.Listener // none for a job of one
	scheduler     *scheduler.Scheduler
	sessions      map[scheduler.Session]*session
	lastSession   scheduler.Session
	visits        map[*session]*visit
	endedSessions endedSessions
	gathering     bool // news is held until a timer ends
	reached       bool // by a socket
	closed        bool
	failure       error
	ended         chan struct{}
	end           func()
}

// Serve starts the scheduler at the configured rendezvous. host is the ID of the node that embeds it, or negative.
func Serve(settings config.Config, host int, log *slog.Logger) (*Service, error) {
	s := &Service{
		Rendezvous: settings.Rendezvous, config: settings, log: log, stopWatching: func() {},
		gate:      handshake.Gate{Token: settings.Token, Job: handshake.NewJobID(), Timeout: handshakeTimeout, Nodes: settings.NumWorkers + settings.NumServers},
		scheduler: scheduler.NewScheduler(settings.Size(), host),
		sessions:  map[scheduler.Session]*session{}, visits: map[*session]*visit{},
		endedSessions: endedSessions{causes: map[scheduler.Session]string{}}, ended: make(chan struct{}),
	}
	s.scheduler.Encryption = string(settings.Encryption)
	s.end = sync.OnceFunc(func() { close(s.ended) })
	if settings.Alone() {
		return s, nil
	}
	if err := transport.CheckRoomFor(settings.NumWorkers+settings.NumServers, "the scheduler of this job"); err != nil {
		return nil, err
	}
	if err := s.listen(); err != nil {
		return nil, err
	}
	s.listener().Serve(s.crashed, s.admit)
	if s.file != nil && settings.Interface == "" && hostOf(s.listener().Address()) == loopback {
		s.watch(s.watchForKnocks)
	}
	if s.forwarded {
		s.watch(s.advertise)
	}
	return s, nil
}

// watch runs work until stopWatching ends its context.
func (s *Service) watch(work func(context.Context)) {
	ctx, cancel := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	s.stopWatching = func() {
		cancel()
		<-stopped
	}
	status.Go(s.crashed, func() {
		defer close(stopped)
		work(ctx)
	})
}

// Connect gives the embedding node its connection, which needs no socket.
func (s *Service) Connect() *Connection {
	near, far := net.Pipe()
	connection := &Connection{Channel: newChannel(s.config, nil), Job: s.gate.Job}
	connection.attach(near, 0)
	if opened := s.open(""); opened != nil {
		opened.attach(far, 0)
		status.Go(s.crashed, func() { s.serve(opened) })
	} else {
		_ = far.Close()
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if len(s.listeners) > 0 {
		connection.LocalHost = hostOf(s.listener().Address())
		connection.SchedulerHost = connection.LocalHost
	}
	return connection
}

// step runs one event and sends what it caused. It does nothing, and returns false, once the service is closed.
func (s *Service) step(event func()) bool {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.closed {
		return false
	}
	event()
	s.paceNews()
	s.deliverAll()
	if ended, failure := s.scheduler.Outcome(); ended {
		s.failure = failure
		if s.config.Role == config.Scheduler && status.CodeOf(failure) == status.Config {
			time.AfterFunc(linger, s.end)
		} else {
			s.end()
		}
	}
	return true
}

func (s *Service) deliverAll() {
	for _, delivery := range s.scheduler.Drain() {
		s.deliver(delivery)
	}
}

func (s *Service) paceNews() {
	if s.gathering || !s.scheduler.HasNews() {
		return
	}
	s.scheduler.Flush()
	s.gathering = true
	pause := min(time.Duration(s.config.NumWorkers+s.config.NumServers)*newsPause, longestNewsPause)
	time.AfterFunc(pause, func() {
		status.Go(s.crashed, func() { s.step(func() { s.gathering = false }) })
	})
}

func (s *Service) crashed(failure error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.failure = failure
	s.end()
}

// Expire ends the job if it has not formed by its deadline.
func (s *Service) Expire() {
	s.step(func() { s.scheduler.Abort(JoinTimeout(s.config, s.scheduler.Missing())) })
}

// Ended is closed when the job has ended.
func (s *Service) Ended() <-chan struct{} { return s.ended }

// Close stops the scheduler, after sending what it had queued, and returns the job's failure.
func (s *Service) Close() error {
	s.stopWatching()
	if s.file != nil {
		s.file.withdraw()
	}
	var closing sync.WaitGroup
	s.mutex.Lock()
	failure := s.failure
	if failure == nil { // the news may say why its host is stopping
		s.scheduler.Flush()
		s.deliverAll()
	}
	s.closed = true
	for _, open := range s.sessions {
		s.endVisit(open)
		closing.Go(open.Close)
	}
	s.mutex.Unlock()
	closing.Wait()
	// The ports close last: a node whose connection drops now must still be able to fetch its last messages.
	for _, listener := range s.listeners {
		listener.Close()
	}
	s.gate.Close()
	return failure
}
