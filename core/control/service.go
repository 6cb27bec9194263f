package control

import (
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

// linger is how long a dedicated scheduler goes on telling latecomers that its job's settings disagreed.
const linger = 5 * time.Second

// Service runs a job's scheduler. It is safe for concurrent use.
type Service struct {
	// Rendezvous is the configured one, with the port that was bound.
	Rendezvous config.Rendezvous

	config config.Config
	log    *slog.Logger
	gate   handshake.Gate
	file   *noticeFile // nil unless the job meets at a file
	// stopWatching returns once listeners and file can change no more.
	stopWatching func()

	mutex     sync.Mutex
	listeners []*transport.Listener // none for a job of one
	scheduler *cluster.Scheduler
	channels  map[cluster.Session]*Channel // nil once closed
	sessions  cluster.Session
	failure   error
	ended     chan struct{}
	end       func()
}

// Serve starts the scheduler at the configured rendezvous. host is the ID of the node that embeds it, or negative.
func Serve(settings config.Config, host int, log *slog.Logger) (*Service, error) {
	s := &Service{
		Rendezvous: settings.Rendezvous, config: settings, log: log, stopWatching: func() {},
		gate:      handshake.Gate{Token: settings.Token, Job: handshake.NewJobID(), Timeout: handshakeTimeout},
		scheduler: cluster.NewScheduler(cluster.Size{Workers: settings.NumWorkers, Servers: settings.NumServers}, host),
		channels:  map[cluster.Session]*Channel{}, ended: make(chan struct{}),
	}
	s.end = sync.OnceFunc(func() { close(s.ended) })
	if settings.Alone() {
		return s, nil
	}
	if err := s.listen(); err != nil {
		return nil, err
	}
	s.listener().Serve(s.crashed, s.admit)
	if s.file != nil && settings.Interface == "" && hostOf(s.listener().Address()) == loopback {
		s.watchForKnocks()
	}
	return s, nil
}

func (s *Service) admit(socket *transport.Socket) {
	if err := s.gate.Admit(socket); err != nil {
		s.log.Info("refused a connection to the scheduler", "from", socket.RemoteAddr(), "cause", err)
		return
	}
	s.attend(socket)
}

// Connect gives the embedding node its connection, which needs no socket.
func (s *Service) Connect() *Connection {
	near, far := net.Pipe()
	status.Go(s.crashed, func() { s.attend(far) })
	connection := &Connection{Channel: newChannel(near, s.config.PeerTimeout), Job: s.gate.Job}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if len(s.listeners) > 0 {
		connection.LocalHost = hostOf(s.listener().Address())
		connection.SchedulerHost = connection.LocalHost
	}
	return connection
}

func (s *Service) attend(conn net.Conn) {
	channel := newChannel(conn, s.config.PeerTimeout)
	defer channel.Close()
	var session cluster.Session
	admitted := s.step(func() {
		s.sessions++
		session = s.sessions
		s.channels[session] = channel
	})
	for admitted {
		message, err := channel.Receive()
		if err != nil {
			// Two steps, so that a node that was only frozen can read on waking why it was dropped.
			s.step(func() { s.scheduler.Disconnected(session, err.Error()) })
			s.step(func() { delete(s.channels, session) })
			return
		}
		admitted = s.step(func() { s.scheduler.Receive(session, message) })
	}
}

// step runs one event and sends what it caused. It does nothing, and returns false, once the service is closed.
func (s *Service) step(event func()) bool {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.channels == nil {
		return false
	}
	event()
	for _, delivery := range s.scheduler.Drain() {
		if channel := s.channels[delivery.To]; channel != nil {
			channel.Send(delivery.Message)
		}
	}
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
	for _, listener := range s.listeners {
		listener.Close()
	}
	if s.file != nil {
		s.file.withdraw()
	}
	s.gate.Close()
	s.mutex.Lock()
	channels, failure := s.channels, s.failure
	s.channels = nil
	s.mutex.Unlock()
	var closing sync.WaitGroup
	for _, channel := range channels {
		closing.Go(channel.Close)
	}
	closing.Wait()
	return failure
}
