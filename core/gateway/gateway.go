package gateway

import (
	"context"
	"encoding/json"
	"log/slog"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/base/host"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// Reply answers a request. Its Data must stay as it is until the session's next request, or its end.
type Reply struct {
	Fields any
	Data   [][]byte
}

type handler func(session *Session, fields json.RawMessage, data []byte) (Reply, error)

// Gateway answers the readers of one process. It is safe for concurrent use.
type Gateway struct {
	Traffic Traffic

	config   config.Config
	log      *slog.Logger
	ctx      context.Context
	cancel   func()
	running  sync.WaitGroup
	memory   budget
	handlers sync.Map // by kind

	mutex    sync.Mutex
	sessions map[*Session]struct{}
}

// New makes a gateway that has no handlers. Of the settings it reads the encryption and the peer timeout.
func New(settings config.Config, log *slog.Logger) *Gateway {
	g := &Gateway{config: settings, log: log, sessions: map[*Session]struct{}{}}
	g.ctx, g.cancel = context.WithCancel(context.Background())
	return g
}

// Handle has answer take the requests of type R, in place of any other. Their data is lent until the reply has gone.
// An error goes to the reader with its status, and the session goes on.
func Handle[R any](g *Gateway, answer func(session *Session, request *R, data []byte) (Reply, error)) {
	g.handlers.Store(kindOf(reflect.TypeFor[R]()), handler(func(session *Session, fields json.RawMessage, data []byte) (Reply, error) {
		request := new(R)
		if err := json.Unmarshal(fields, request); err != nil {
			return Reply{}, wire.Malformed("a reader's request cannot be read: %v", err)
		}
		return answer(session, request, data)
	}))
}

// Sessions counts the readers' open connections.
func (g *Gateway) Sessions() int {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	return len(g.sessions)
}

// Serve takes a connection that has proved a reader's key, and answers it on a goroutine of its own.
func (g *Gateway) Serve(socket *transport.Socket) {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	if g.ctx.Err() != nil {
		_ = socket.Close()
		return
	}
	g.running.Add(1)
	session := &Session{gateway: g, stream: newStream(socket, g.config.PeerTimeout, &g.Traffic)}
	session.Context, session.cancel = context.WithCancel(g.ctx)
	context.AfterFunc(session.Context, func() { _ = socket.Close() })
	refusal := g.admit(session)
	// A panic ends only the session, since no reader may end the job.
	status.Go(func(err error) { g.log.Error("a reader's request failed", "cause", err) }, func() {
		defer g.end(session)
		err := session.open(refusal)
		for err == nil {
			err = session.answerNext()
		}
		g.log.Debug("a reader's connection ended", "from", socket.RemoteAddr(), "cause", err)
	})
}

func (g *Gateway) end(session *Session) {
	defer g.running.Done()
	defer func() {
		g.mutex.Lock()
		defer g.mutex.Unlock()
		delete(g.sessions, session)
	}()
	session.cancel()
	session.endReply()
	for _, state := range session.states {
		state.Close()
	}
}

// Close ends every session, and returns once none uses what a handler lent it.
func (g *Gateway) Close() {
	g.mutex.Lock()
	g.cancel()
	g.mutex.Unlock()
	g.running.Wait()
}

// Session is one reader's connection. Only its own goroutine, which runs the handlers, may use it.
type Session struct {
	// Context ends with the session.
	Context context.Context
	// HostID is the reader's, as host.ID gives it.
	HostID string

	gateway    *Gateway
	stream     *stream
	cancel     func()
	data       []byte
	afterReply []func()
	states     map[reflect.Type]State
	// idleSince is zero unless it waits for a request. Other sessions read it.
	idleSince atomic.Int64
}

// State is what handlers keep for a session. Close runs when that ends.
type State interface{ Close() }

// StateOf returns the session's state of type S, which begins as its zero value.
func StateOf[S any, P interface {
	*S
	State
}](session *Session) P {
	if session.states == nil {
		session.states = map[reflect.Type]State{}
	}
	key := reflect.TypeFor[S]()
	if session.states[key] == nil {
		session.states[key] = P(new(S))
	}
	return session.states[key].(P)
}

// Socket is for the connection's addresses.
func (s *Session) Socket() *transport.Socket { return s.stream.socket }

// AfterReply runs release once the current request's reply has gone, or cannot go.
func (s *Session) AfterReply(release func()) { s.afterReply = append(s.afterReply, release) }

func (s *Session) endReply() {
	pending := s.afterReply
	s.afterReply = nil
	for _, release := range pending {
		release()
	}
}

// open leaves TLS only if both ends' settings allow that.
func (s *Session) open(refusal *NotHere) error {
	if refusal != nil {
		s.stream.readPatience = LongestWait // It is not counted, so it may not stay.
	}
	outer, _, err := s.stream.receive(MaxRequestBytes, nil)
	var reader opening
	if err == nil {
		err = json.Unmarshal(outer.Fields, &reader)
	}
	if err != nil {
		return err
	}
	if refusal != nil {
		_ = s.stream.send(envelopeOf(refusal), nil, nil)
		return refusal
	}
	s.HostID = reader.HostID
	local := reader.HostID == host.ID() && s.stream.socket.IsDirect(reader.Ports)
	allowsPlain := func(choice config.Encryption) bool {
		return choice == config.EncryptNothing || choice == config.EncryptBetweenHosts && local
	}
	plain := allowsPlain(s.gateway.config.Encryption) && allowsPlain(config.Encryption(reader.Encryption))
	err = s.stream.send(envelope{}, plain, nil)
	s.stream.plain = plain
	s.stream.readPatience = 0 // The kernel's probes end the connection of a host that is gone.
	return err
}

func (s *Session) answerNext() error {
	s.idleSince.Store(int64(time.Since(started)))
	outer, data, err := s.stream.receive(MaxRequestBytes, s.data)
	s.idleSince.Store(0)
	if err != nil {
		return err
	}
	s.data = data
	defer s.endReply()
	answer, known := s.gateway.handlers.Load(outer.Kind)
	if !known {
		return s.stream.send(envelopeOf(status.Errorf(status.Auth, "a reader may only read, and cannot ask %.40q here", outer.Kind)), nil, nil)
	}
	reply, err := answer.(handler)(s, outer.Fields, data)
	var head []byte
	if err == nil {
		head, err = s.headOf(reply)
	}
	if err != nil && s.Context.Err() != nil {
		return err // A reader would take it as final, but another host may answer.
	}
	if err != nil {
		return s.stream.send(envelopeOf(err), nil, nil)
	}
	return s.stream.sendEncoded(head, reply.Data)
}

// headOf encodes all of a reply but its data. Large fields, such as a plan's, count against the budget as data does.
func (s *Session) headOf(reply Reply) ([]byte, error) {
	head, err := encodeHead(envelope{}, reply.Fields, reply.Data)
	if err == nil && len(head) > uncountedBytes {
		err = s.reserve(len(head))
	}
	return head, err
}
