// Package handshake opens every connection. Both ends prove that they know the job's token, without
// sending it, and nothing of variable length is read until they have.
//
//	dialer   → hello:     magic, protocol, nonce
//	listener → challenge: magic, protocol, nonce, job ID
//	dialer   → proof:     HMAC-SHA256(token, "dialer" + hello + challenge)
//	listener → verdict:   1 and HMAC-SHA256(token, "listener" + hello + challenge), or zeros
package handshake

import (
	"bytes"
	"container/list"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/wire"
)

// MaxPending bounds the connections that a Gate has not yet authenticated.
const MaxPending = 256

const (
	magic      = "GRADWIRE"
	nonceBytes = 16
	helloBytes = len(magic) + 4 + nonceBytes
)

// Errors of a Dial that reached something other than its own job.
var (
	ErrNotGradwire = errors.New("what listens there is not gradwire")
	ErrOtherJob    = errors.New("another gradwire job listens there")
)

// JobID tells apart jobs that share a token. Its scheduler draws it.
type JobID [16]byte

// NewJobID draws a random ID.
func NewJobID() (id JobID) {
	_, _ = rand.Read(id[:]) // cannot fail
	return id
}

func newHello() []byte {
	hello := binary.LittleEndian.AppendUint32([]byte(magic), wire.Protocol)
	nonce := NewJobID()
	return append(hello, nonce[:]...)
}

func checkHello(hello []byte) error {
	if !bytes.HasPrefix(hello, []byte(magic)) {
		return ErrNotGradwire
	}
	if protocol := binary.LittleEndian.Uint32(hello[len(magic):]); protocol != wire.Protocol {
		return status.Errorf(status.Config, "it speaks gradwire protocol %d and this process speaks %d; "+
			"install the same gradwire release everywhere", protocol, wire.Protocol)
	}
	return nil
}

func prove(token, side string, hello, challenge []byte) []byte {
	mac := hmac.New(sha256.New, []byte(token))
	mac.Write([]byte(side))
	mac.Write(hello)
	mac.Write(challenge)
	return mac.Sum(nil)
}

func exchange(conn net.Conn, message []byte, replyBytes int) ([]byte, error) {
	if _, err := conn.Write(message); err != nil {
		return nil, err
	}
	reply := make([]byte, replyBytes)
	count, err := io.ReadFull(conn, reply)
	return reply[:count], err
}

// Dial authenticates a new connection, within the deadline that the caller set on it, and returns the
// listener's job. If expected is not zero, any other job is refused before the proof is sent.
func Dial(conn net.Conn, token string, expected JobID) (JobID, error) {
	hello := newHello()
	challenge, err := exchange(conn, hello, helloBytes+len(expected))
	if !strings.HasPrefix(magic, string(challenge[:min(len(challenge), len(magic))])) {
		return JobID{}, ErrNotGradwire // another service's greeting may be shorter than a challenge
	}
	if err != nil {
		return JobID{}, err
	}
	if err := checkHello(challenge); err != nil {
		return JobID{}, err
	}
	job := JobID(challenge[helloBytes:])
	if expected != (JobID{}) && job != expected {
		return JobID{}, ErrOtherJob
	}
	verdict, err := exchange(conn, prove(token, "dialer", hello, challenge), 1+sha256.Size)
	if err != nil {
		return JobID{}, err
	}
	if verdict[0] != 1 || !hmac.Equal(verdict[1:], prove(token, "listener", hello, challenge)) {
		return JobID{}, status.Errorf(status.Auth,
			"it has a different token; give every process of the job the same GRADWIRE_TOKEN")
	}
	return job, nil
}

// Gate authenticates a listener's connections. It is safe for concurrent use.
type Gate struct {
	Token   string
	Job     JobID
	Timeout time.Duration

	mutex sync.Mutex
	// The pending connections, oldest first: those that have yet to say hello, and the rest.
	silent, greeted list.List
	closed          bool
}

// Admit authenticates conn. On success conn has no deadline; on failure it is closed.
func (g *Gate) Admit(conn net.Conn) error { return g.AdmitWith(conn, func() error { return nil }) }

// AdmitWith is Admit, and then runs introduce, which reads what the dialer must say first. Until that
// returns, conn keeps its deadline and counts as pending.
func (g *Gate) AdmitWith(conn net.Conn, introduce func() error) error {
	_ = conn.SetDeadline(time.Now().Add(g.Timeout))
	hello := make([]byte, helloBytes)
	err := g.hold(&g.silent, conn, func() error {
		_, err := io.ReadFull(conn, hello)
		return err
	})
	if err == nil {
		err = g.hold(&g.greeted, conn, func() error {
			if err := g.challenge(conn, hello); err != nil {
				return err
			}
			return introduce()
		})
	}
	if err == nil {
		err = conn.SetDeadline(time.Time{}) // fails if conn was evicted just as it passed
	}
	if err != nil {
		_ = conn.Close()
	}
	return err
}

// hold counts conn as pending while stage runs.
func (g *Gate) hold(pending *list.List, conn net.Conn, stage func() error) error {
	g.mutex.Lock()
	if g.closed {
		_ = conn.Close()
	}
	// Evicting the oldest, instead of refusing the newest, keeps silent clients from locking real ones out.
	// Taking it from the longer list keeps a stream of them from cutting off a handshake on a slow link.
	if g.silent.Len()+g.greeted.Len() >= MaxPending {
		longer := &g.silent
		if g.greeted.Len() > g.silent.Len() {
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

func (g *Gate) challenge(conn net.Conn, hello []byte) error {
	challenge := append(newHello(), g.Job[:]...)
	if err := checkHello(hello); err != nil {
		if !errors.Is(err, ErrNotGradwire) {
			_, _ = conn.Write(challenge) // so that the dialer can name both versions
		}
		return err
	}
	proof, err := exchange(conn, challenge, sha256.Size)
	if err != nil {
		return err
	}
	if !hmac.Equal(proof, prove(g.Token, "dialer", hello, challenge)) {
		_, _ = conn.Write(make([]byte, 1+sha256.Size))
		return status.Errorf(status.Auth, "it does not know this job's token")
	}
	_, err = conn.Write(append([]byte{1}, prove(g.Token, "listener", hello, challenge)...))
	return err
}

// Close ends the handshakes under way, and fails later ones.
func (g *Gate) Close() {
	g.mutex.Lock()
	defer g.mutex.Unlock()
	g.closed = true
	for _, pending := range []*list.List{&g.silent, &g.greeted} {
		for entry := pending.Front(); entry != nil; entry = entry.Next() {
			_ = entry.Value.(net.Conn).Close()
		}
	}
}
