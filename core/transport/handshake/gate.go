package handshake

import (
	"container/list"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/transport"
)

// MaxPending bounds the connections that a Gate has not yet authenticated, beyond one for each of its Nodes.
const MaxPending = 256

// Gate authenticates a listener's connections. It is safe for concurrent use.
type Gate struct {
	Token   string
	Job     JobID
	Timeout time.Duration
	// Nodes is the size of the job, all of which may dial at once.
	Nodes int
	// Readers takes each reader's connection, secured and with no deadline. If it is nil, they are refused.
	Readers func(*transport.Socket)

	toMembers, toReaders lazyIdentity

	mutex sync.Mutex
	// The pending connections, oldest first: those that have yet to say hello, those of readers, and the rest.
	silent, reading, greeted list.List
	closed                   bool
}

type lazyIdentity struct {
	once     sync.Once
	identity *tls.Config
	err      error
}

func (l *lazyIdentity) secure(socket *transport.Socket, own side, derive func() (*tls.Config, error)) error {
	l.once.Do(func() { l.identity, l.err = derive() })
	if l.err != nil {
		return l.err
	}
	return secure(socket, own, l.identity)
}

// Dial is the package's Dial to another process of the gate's job. It derives the job's key only once.
func (g *Gate) Dial(socket *transport.Socket) error {
	if _, err := greet(socket, magic, g.Job); err != nil {
		return err
	}
	return g.secure(socket, dialer)
}

func (g *Gate) secure(socket *transport.Socket, own side) error {
	return g.toMembers.secure(socket, own, func() (*tls.Config, error) { return newIdentity(g.Token, g.Job) })
}

// Admit secures socket. On success it has no deadline. On failure it is closed, unless the error is ErrReader.
func (g *Gate) Admit(socket *transport.Socket) error {
	return g.AdmitWith(socket, func() error { return nil })
}

// AdmitWith is Admit, and then runs introduce, which reads what the dialer must say first. Until that
// returns, socket keeps its deadline and counts as pending.
func (g *Gate) AdmitWith(socket *transport.Socket, introduce func() error) error {
	_ = socket.SetDeadline(time.Now().Add(g.Timeout))
	hello := make([]byte, helloBytes)
	err := g.hold(&g.silent, socket, func() error {
		_, err := io.ReadFull(socket, hello)
		return err
	})
	if err == nil {
		pending := &g.greeted
		if isReader(hello) {
			pending = &g.reading
		}
		err = g.hold(pending, socket, func() error {
			if err := g.answer(socket, hello); err != nil || isReader(hello) {
				return err
			}
			return introduce()
		})
	}
	if err == nil {
		err = socket.SetDeadline(time.Time{}) // fails if it was evicted just as it passed
	}
	if err != nil {
		_ = socket.Close()
	} else if isReader(hello) {
		g.Readers(socket)
		return ErrReader
	}
	return err
}

// answer tells even a dialer that it refuses what listens here, so that the dialer can say what is wrong.
func (g *Gate) answer(socket *transport.Socket, hello []byte) error {
	expected, err := parseHello(hello)
	if errors.Is(err, ErrNotGradwire) {
		return errors.New("it is not gradwire")
	}
	_, unsent := socket.Write(newHello(g.Job))
	switch {
	case err != nil:
		return err
	case unsent != nil:
		return unsent
	case expected != JobID{} && expected != g.Job:
		return errors.New("it dialed another gradwire job")
	case isReader(hello) && g.Readers == nil:
		return errors.New("it is a reader, and this port takes none")
	case isReader(hello):
		return g.toReaders.secure(socket, listener, func() (*tls.Config, error) { return newHostIdentity(g.Token) })
	}
	return g.secure(socket, listener)
}

// hold counts conn as pending while stage runs.
func (g *Gate) hold(pending *list.List, conn net.Conn, stage func() error) error {
	g.mutex.Lock()
	if g.closed {
		_ = conn.Close()
	}
	// Evicting the oldest, instead of refusing the newest, keeps silent clients from locking real ones out.
	// Taking it from the longer list keeps a stream of them from cutting off a handshake on a slow link.
	// A crowd of readers never cuts off one of the job's own nodes.
	if g.silent.Len()+g.reading.Len()+g.greeted.Len() >= MaxPending+g.Nodes {
		longer := &g.silent
		if g.reading.Len() > longer.Len() {
			longer = &g.reading
		}
		if g.greeted.Len() > max(longer.Len(), g.Nodes) {
			longer = &g.greeted
		}
		_ = longer.Remove(longer.Front()).(net.Conn).Close()
	}
	entry := pending.PushBack(conn)
	g.mutex.Unlock()

	err := stage()

	g.mutex.Lock()
	defer g.mutex.Unlock()
	pending.Remove(entry)
	return err
}

// Close ends the handshakes under way, and fails later ones.
func (g *Gate) Close() {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	g.closed = true
	for _, pending := range []*list.List{&g.silent, &g.reading, &g.greeted} {
		for entry := pending.Front(); entry != nil; entry = entry.Next() {
			_ = entry.Value.(net.Conn).Close()
		}
	}
}
