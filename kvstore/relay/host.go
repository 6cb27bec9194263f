package relay

import (
	"log/slog"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/relay/tracker"
)

// Heartbeat is how long a leader waits for a piece before it answers without.
const Heartbeat = 50 * time.Millisecond

// MostQueued bounds the pieces that a follower has asked for and not heard of.
const MostQueued = 8192

// Follow asks where to begin. The reply is Entry.
type Follow struct{ Offer uint64 }

// Entry has a negative Block if the leader does not know yet.
type Entry struct{ Block int }

// Give adds to the session's queue of wanted pieces, and asks for the first few. The reply is Given, with their bytes end to end.
type Give struct {
	Offer uint64
	More  []reads.Wanted `json:",omitempty"`
}

// Given takes pieces off the front of the queue. It may take none.
type Given struct {
	// Had is false for one that the leader has dropped, or will never get.
	Had []bool `json:",omitempty"`
	// Waited is set if the leader had to wait for them. Starved is as in Offer.SetStarved.
	Waited, Starved bool `json:",omitempty"`
}

var errWithdrawn = &gateway.NotHere{Reason: "that reader no longer offers the version"}

// Host is the side of a reader that its followers dial. It has one offer at a time, and is safe for concurrent use.
type Host struct {
	settings config.Config
	gateway  *gateway.Gateway
	relayed  atomic.Uint64

	mutex         sync.Mutex
	address       netip.AddrPort
	stopListening func()
	offer         *Offer
	// expiry is nil while the offer's fetch runs.
	expiry *time.Timer
}

// NewHost does not listen yet.
func NewHost(settings config.Config) *Host {
	h := &Host{settings: settings, gateway: gateway.New(settings, slog.New(slog.DiscardHandler)), stopListening: func() {}}
	gateway.Handle(h.gateway, h.follow)
	gateway.Handle(h.gateway, h.give)
	return h
}

// Traffic is that of its followers' connections.
func (h *Host) Traffic() *gateway.Traffic { return &h.gateway.Traffic }

// Relayed counts the bytes of the pieces that it has given.
func (h *Host) Relayed() uint64 { return h.relayed.Load() }

// Begin makes an offer in place of the last, and listens for the job's readers at local only. The lead has no address if it
// cannot listen, or is busy with another fetch. The offer is of use to nobody then.
func (h *Host) Begin(local netip.Addr, job handshake.JobID, blocks int) (*Offer, tracker.Lead) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	offer := newOffer(blocks)
	if h.offer != nil && h.expiry == nil || h.address.Addr() != local && h.listen(local, job) != nil {
		offer.withdraw()
		return offer, tracker.Lead{}
	}
	h.dropOffer()
	h.offer = offer
	return offer, tracker.Lead{Address: h.address, Offer: offer.ID}
}

// End follows each Begin. The offer of a fetch that succeeded lingers, for the followers that are behind.
func (h *Host) End(offer *Offer, succeeded bool) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	switch {
	case h.offer != offer:
	case succeeded:
		h.expiry = time.AfterFunc(tracker.Linger, func() { h.End(offer, false) })
	default:
		h.dropOffer()
	}
}

func (h *Host) dropOffer() {
	if h.offer != nil {
		h.offer.withdraw()
	}
	if h.expiry != nil {
		h.expiry.Stop()
	}
	h.offer, h.expiry = nil, nil
}

func (h *Host) listen(local netip.Addr, job handshake.JobID) error {
	token, err := handshake.ReaderToken(h.settings.Token) // With the job's own, it would pose as a server.
	if err != nil {
		return err
	}
	listener, err := transport.Listen("tcp", netip.AddrPortFrom(local, 0).String())
	if err != nil {
		return err
	}
	bound, _ := netip.ParseAddrPort(listener.Address().String())
	gate := &handshake.Gate{Token: token, Job: job, Timeout: 5 * gateway.LongestWait, Readers: h.gateway.Serve}
	listener.Serve(func(error) {}, func(socket *transport.Socket) { // Followers that are not accepted go to the servers.
		if gate.Admit(socket) == nil {
			_ = socket.Close() // It dialed as a member of a job.
		}
	})
	h.stopListening()
	h.address = netip.AddrPortFrom(local, bound.Port())
	h.stopListening = func() {
		listener.Close()
		gate.Close()
	}
	return nil
}

// Close must follow every End.
func (h *Host) Close() {
	h.mutex.Lock()
	h.dropOffer()
	h.stopListening()
	h.mutex.Unlock()
	h.gateway.Close()
}

// await calls look under the offer's lock at each change, until it is satisfied or a heartbeat has passed.
func (h *Host) await(id uint64, look func(*Offer) bool) (waited bool, err error) {
	h.mutex.Lock()
	offer := h.offer
	h.mutex.Unlock()
	if offer == nil || offer.ID != id {
		return false, errWithdrawn
	}
	var heartbeat <-chan time.Time
	for satisfied := false; ; waited = true {
		changed, err := offer.watch(func() { satisfied = look(offer) })
		if err != nil || satisfied {
			return waited, err
		}
		if heartbeat == nil {
			heartbeat = time.After(Heartbeat)
		}
		select {
		case <-changed:
		case <-heartbeat:
			return true, nil
		}
	}
}

func (h *Host) follow(_ *gateway.Session, request *Follow, _ []byte) (gateway.Reply, error) {
	var entry Entry
	_, err := h.await(request.Offer, func(offer *Offer) bool {
		entry.Block = offer.entryPoint()
		return entry.Block >= 0
	})
	return gateway.Reply{Fields: entry}, err
}

// wanted is a session's queue.
type wanted struct{ pieces []reads.Wanted }

func (*wanted) Close() {}

func (h *Host) give(session *gateway.Session, request *Give, _ []byte) (reply gateway.Reply, err error) {
	queue := gateway.StateOf[wanted](session)
	if len(queue.pieces)+len(request.More) > MostQueued {
		return reply, wire.Malformed("a reader asked another for over %d pieces at once", MostQueued)
	}
	queue.pieces = append(queue.pieces, request.More...)
	var given Given
	given.Waited, err = h.await(request.Offer, func(offer *Offer) bool {
		given.Had, reply.Data = offer.resolve(queue.pieces)
		given.Starved = offer.starved
		return len(given.Had) > 0 || len(queue.pieces) == 0
	})
	if err != nil {
		return gateway.Reply{}, err
	}
	queue.pieces = queue.pieces[len(given.Had):]
	for _, piece := range reply.Data {
		h.relayed.Add(uint64(len(piece)))
	}
	reply.Fields = given
	return reply, nil
}
