package engine

import "github.com/gradwire/gradwire/core/wire"

const (
	kindFence = iota
	kindFencePassed
)

// Fence calls passed after a round trip to each peer. By then each has handled every frame that was
// posted or sent to it before, and this node has handled what each had posted before that.
// A peer whose link breaks counts as passed.
func Fence(peers []*Peer, passed func()) {
	remaining := 1
	count := func() {
		if remaining--; remaining == 0 {
			passed()
		}
	}
	for _, peer := range peers {
		if peer.failure == nil && !peer.engine.closed {
			remaining++
			peer.fences.Push(count)
			peer.Post(&wire.Frame{Header: wire.Header{Service: wire.ServiceEngine, Kind: kindFence}})
		}
	}
	count()
}

// Contacted lists the peers that have a link or are getting one.
func (e *Engine) Contacted() []*Peer {
	var peers []*Peer
	for _, peer := range e.peers {
		if peer.link != nil || peer.connecting {
			peers = append(peers, peer)
		}
	}
	return peers
}

func handleFence(from *Peer, frame *wire.Frame) error {
	switch {
	case frame.Kind == kindFence:
		from.Post(&wire.Frame{Header: wire.Header{Service: wire.ServiceEngine, Kind: kindFencePassed}})
	case frame.Kind == kindFencePassed && from.fences.Len() > 0:
		from.fences.Pop()()
	default:
		return wire.Malformed("an unexpected fence frame of kind %d", frame.Kind)
	}
	return nil
}
