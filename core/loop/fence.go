package loop

import (
	"slices"

	"github.com/gradwire/gradwire/core/wire"
)

const (
	kindFence = iota
	kindFencePassed
)

// Fence calls passed after a round trip to each peer. By then each has handled every frame that was
// posted or sent to it before, and this loop has handled what each had posted before that.
// A peer whose link breaks counts as passed.
func Fence(peers []*Peer, passed func()) {
	remaining := 1
	count := func() {
		remaining--
		if remaining == 0 {
			passed()
		}
	}
	for _, peer := range peers {
		if peer.failure == nil && !peer.owner.closed {
			remaining++
			peer.fences.Push(count)
			peer.Post(&wire.Frame{Header: wire.Header{Service: wire.ServiceLoop, Kind: kindFence}})
		}
	}
	count()
}

// Contacted lists the peers that have a link, are getting one, or are broken.
func (l *Loop) Contacted() []*Peer {
	return slices.DeleteFunc(l.sortedPeers(), func(peer *Peer) bool { return peer.link == nil && !peer.connecting && !peer.Broken() })
}

func handleFence(from *Peer, frame *wire.Frame) error {
	switch {
	case frame.Kind == kindFence:
		from.Post(&wire.Frame{Header: wire.Header{Service: wire.ServiceLoop, Kind: kindFencePassed}})
	case frame.Kind == kindFencePassed && from.fences.Len() > 0:
		from.fences.Pop()()
	default:
		return wire.Malformed("an unexpected fence frame of kind %d", frame.Kind)
	}
	return nil
}
