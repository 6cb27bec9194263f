package transport

import (
	"context"
	"errors"
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/forkguard"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/transport/seal"
)

// ErrClosed is a link's error once its peer has closed it or died.
var ErrClosed = errors.New("the connection was closed")

// Session is the TLS of a Socket.
type Session interface {
	// Read takes from the connection no more than the records that it needs. Its error may be seal.ErrAltered.
	io.ReadWriter
	// Export gives secrets that only this connection's two ends have. It does so once for each purpose.
	Export(purpose string) (seal.Secrets, error)
}

// Socket is a blocking connection that forked children do not keep. Conn itself bypasses the session.
type Socket struct {
	net.Conn
	session   Session
	closeOnce func()
}

// Secure makes later reads and writes go through session.
func (s *Socket) Secure(session Session) { s.session = session }

func (s *Socket) stream() io.ReadWriter {
	if s.session != nil {
		return s.session
	}
	return s.Conn
}

func (s *Socket) Read(into []byte) (int, error)   { return s.stream().Read(into) }
func (s *Socket) Write(bytes []byte) (int, error) { return s.stream().Write(bytes) }

// Export is that of the session, for a link that seals its own frames.
func (s *Socket) Export(purpose string) (seal.Secrets, error) {
	if s.session == nil {
		return seal.Secrets{}, errors.New("the connection has had no handshake")
	}
	return s.session.Export(purpose)
}

// Guard takes ownership of a TCP or Unix connection.
func Guard(conn net.Conn) *Socket {
	return &Socket{Conn: conn, closeOnce: forkguard.Track(conn.(forkguard.File))}
}

// Dial connects to a "tcp" or "unix" address.
func Dial(ctx context.Context, network, address string) (*Socket, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return Guard(conn), nil
}

// NextDelay is how long to wait before another Dial, given the wait before the last.
func NextDelay(last time.Duration) time.Duration { return min(2*last, 100*time.Millisecond) }

// Close may be called more than once.
func (s *Socket) Close() error {
	s.closeOnce()
	return nil
}

// Detach closes s and returns its connection as a non-blocking descriptor outside Go's poller,
// to be closed with forkguard.Close.
func (s *Socket) Detach() (int, error) {
	defer s.closeOnce()
	raw, err := s.Conn.(forkguard.File).SyscallConn()
	if err != nil {
		return -1, err
	}
	var descriptor int
	var duplicateErr error
	err = raw.Control(func(number uintptr) { descriptor, duplicateErr = unix.FcntlInt(number, unix.F_DUPFD_CLOEXEC, 0) })
	if err = errors.Join(err, duplicateErr); err != nil {
		return -1, err
	}
	forkguard.Add(descriptor)
	return descriptor, nil
}

const acceptPause = 50 * time.Millisecond

// mostAcceptFailures outlasts a handshake's time limit, so that idle strangers cannot fail a job by holding descriptors.
var mostAcceptFailures = int(15 * time.Second / acceptPause)

// Listener accepts Sockets, and forked children do not keep it.
type Listener struct {
	listener net.Listener
	// Close stops Serve. It may be called more than once.
	Close func()
}

// Listen binds a "tcp" or "unix" address.
func Listen(network, address string) (*Listener, error) {
	var plain net.ListenConfig
	plain.SetMultipathTCP(false) // links read and set the options of plain TCP
	listener, err := plain.Listen(context.Background(), network, address)
	if err != nil {
		return nil, err
	}
	return &Listener{listener: listener, Close: forkguard.Track(listener.(forkguard.File))}, nil
}

// Address is the address that was bound.
func (l *Listener) Address() net.Addr { return l.listener.Addr() }

// Serve runs handle on a goroutine of its own for each connection, until Close.
// It calls failed if a handler panics, or if the process stays out of descriptors.
func (l *Listener) Serve(failed func(error), handle func(*Socket)) {
	patience := mostAcceptFailures
	status.Go(failed, func() {
		for failures := 0; ; {
			conn, err := l.listener.Accept()
			switch {
			case errors.Is(err, net.ErrClosed):
				return
			case err != nil:
				failures++
				if failures == patience {
					failed(status.Errorf(status.Resource, "cannot accept a connection: %v", ExplainLimit(err)))
				}
				time.Sleep(acceptPause)
			default:
				failures = 0
				socket := Guard(conn)
				status.Go(failed, func() { handle(socket) })
			}
		}
	})
}
