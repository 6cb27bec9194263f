package mesh

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
	"github.com/gradwire/gradwire/core/transport/seal"
)

// Attempts are short, so that one begins soon after an outage ends. A long GRADWIRE_PEER_TIMEOUT stretches them.
const (
	connectPatience = 500 * time.Millisecond
	answerPatience  = 3 * time.Second
)

// introduction is what a dialer says after the handshake.
type introduction struct {
	// The dialer's node, and the one that it means to reach. All of a job's nodes prove the same key.
	Node, CalleeNode uint32
	// The dialer's incarnation, and the one that it means to reach.
	Incarnation, Callee uint32
	// The dialer's loop, and the one that it means to reach.
	Loop, CalleeLoop uint8
	// Subflows asks for a new link. If it is 0, the dial is about connection Number of a TCP link's Subflow.
	Subflows, Subflow uint16
	Number            uint32
	Ports             transport.Ports
}

// answer is the listener's reply.
type answer struct {
	Verdict  verdict
	Subflows uint8 // of the TCP link that exists, with the verdict linked
	// WithinHost is true of a TCP link if it is true of its first connection.
	WithinHost bool
}

type verdict uint8

const (
	refused  verdict = iota // for good
	accepted                // this connection will be used
	busy                    // the link is being made through another connection
	linked                  // the listener has its end already, and the dialer may have missed the news
)

var (
	errRefused = fmt.Errorf("%w, and a new one was refused", transport.ErrClosed)
	errBusy    = errors.New("the link was being made from the other end")
)

// send leaves a failure to show when the socket is next used.
func (a answer) send(socket *transport.Socket) { _ = binary.Write(socket, binary.LittleEndian, a) }

func turnAway(socket *transport.Socket, reply answer) {
	reply.send(socket)
	_ = socket.Close()
}

// HostOf is the address at which this node reaches a contact's host. It is valid after Start.
func (m *Mesh) HostOf(contact scheduler.Contact) string {
	name, _, _ := net.SplitHostPort(contact.TCP)
	return cmp.Or(name, m.schedulerHost)
}

func (m *Mesh) address(r *remote) string {
	_, port, _ := net.SplitHostPort(r.contact.TCP)
	return net.JoinHostPort(m.HostOf(r.contact), port)
}

// introduce returns a socket with ctx's deadline if the verdict is accepted or linked.
// Its error is transport.ErrClosed if trying again is of no use.
func (m *Mesh) introduce(ctx context.Context, r *remote, network, address string, self introduction) (*transport.Socket, answer, error) {
	if r.ctx.Err() != nil {
		return nil, answer{}, fmt.Errorf("%w, and %w", transport.ErrClosed, context.Cause(r.ctx))
	}
	attempt, cancel := context.WithTimeout(ctx, max(answerPatience, m.config.PeerTimeout/4))
	defer cancel()
	defer context.AfterFunc(r.ctx, cancel)()
	connecting, stop := context.WithTimeout(attempt, max(connectPatience, m.config.PeerTimeout/30))
	defer stop()
	socket, err := transport.Dial(connecting, network, address)
	if err != nil {
		return nil, answer{}, markFinal(err)
	}
	keep := context.AfterFunc(attempt, func() { _ = socket.Close() })
	self.Node, self.Incarnation, self.Callee = uint32(m.self), uint32(m.incarnation), uint32(r.contact.Incarnation)
	self.CalleeNode = uint32(r.id)
	self.Loop, self.CalleeLoop = uint8(r.route.From), uint8(r.route.To)
	self.Ports = socket.DialerPorts()
	reply, err := m.converse(socket, self)
	if !keep() {
		err = errors.New("it did not answer")
	}
	if err != nil {
		_ = socket.Close()
		return nil, answer{}, err
	}
	deadline, _ := ctx.Deadline()
	_ = socket.SetDeadline(deadline)
	return socket, reply, nil
}

func (m *Mesh) converse(socket *transport.Socket, self introduction) (reply answer, err error) {
	if err = m.gate.Dial(socket); err != nil {
		return reply, markFinal(err)
	}
	if err = binary.Write(socket, binary.LittleEndian, self); err == nil {
		err = binary.Read(socket, binary.LittleEndian, &reply)
	}
	switch {
	case err != nil || reply.Verdict == accepted:
		return reply, markFinal(err)
	case reply.Verdict == linked && self.Subflows > 0 && reply.Subflows <= config.MaxConnections:
		return reply, nil
	case reply.Verdict == busy:
		return reply, errBusy
	default:
		return reply, errRefused
	}
}

// markFinal marks the errors which show that the peer's process no longer has its port, or that the path alters data.
func markFinal(err error) error {
	code := status.CodeOf(err)
	if errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, handshake.ErrNotGradwire) || errors.Is(err, handshake.ErrOtherJob) ||
		errors.Is(err, seal.ErrAltered) || code == status.Auth || code == status.Config {
		return fmt.Errorf("%w: %w", transport.ErrClosed, err)
	}
	return err
}

func (m *Mesh) accept(socket *transport.Socket) {
	if err := m.gate.Admit(socket); err != nil {
		if !errors.Is(err, handshake.ErrReader) {
			m.log.Info("refused a data connection", "from", socket.RemoteAddr(), "cause", err)
		}
		return
	}
	defer context.AfterFunc(m.ctx, func() { _ = socket.Close() })()
	_ = socket.SetDeadline(time.Now().Add(m.config.PeerTimeout))
	var caller introduction
	if err := binary.Read(socket, binary.LittleEndian, &caller); err != nil {
		_ = socket.Close()
		return
	}
	switch r := m.identify(caller); {
	case r == nil || caller.Subflows > config.MaxConnections:
		turnAway(socket, answer{Verdict: refused})
	case caller.Subflows > 0:
		m.acceptLink(r, socket, terms{int(caller.Subflows), m.staysInHost(r, socket, caller.Ports)})
	default:
		m.acceptSubflow(r, socket, caller)
	}
}

// staysInHost is the listener's decision.
func (m *Mesh) staysInHost(r *remote, socket *transport.Socket, dialerSees transport.Ports) bool {
	return r.contact.HostID == m.roster.Contacts[m.self].HostID && socket.IsDirect(dialerSees)
}
