package collective

import (
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
)

// lane is what one loop has of a group: the transfers that it runs. That loop's lock guards it.
// Loop 0's is a part of the Group. The others take shares of large transfers, as spread.go describes.
type lane struct {
	site    *node.Site
	service *Service
	id      uint64
	// failed takes an error that leaves a transfer's state unsound.
	failed    func(error)
	abandoned bool

	running  map[uint64]*transfer // by ticket
	early    []earlyFrame
	backlogs map[int]*wire.Backlog // of early frames, offers and envelopes, by node ID
	overrun  bool

	// Scratch space.
	operands []reduce.Operand
	sources  [][]byte
}

// earlyFrame came before its group was opened here, or before its transfer began.
type earlyFrame struct {
	from *loop.Peer
	wire.Waiting
}

func (s *Service) newLane(site *node.Site, id uint64) lane {
	return lane{site: site, service: s, id: id, running: map[uint64]*transfer{}, backlogs: map[int]*wire.Backlog{}}
}

func (l *lane) header(kind uint8, ticket uint64) wire.Header {
	return wire.Header{Service: wire.ServiceCollective, Kind: kind, Group: l.id, Ticket: ticket}
}

// isData reports whether a frame is for the transfer of a collective.
func isData(frame *wire.Frame) bool {
	return frame.Kind >= kindContribution && frame.Kind <= kindBegun && frame.Flags&flagMessage == 0
}

func (l *lane) takeData(from *loop.Peer, frame *wire.Frame) error {
	switch running := l.running[frame.Ticket]; {
	case l.abandoned:
	case running != nil:
		return running.take(from, frame)
	default:
		l.postpone(from, frame)
	}
	return nil
}

func (l *lane) postpone(from *loop.Peer, frame *wire.Frame) {
	l.early = append(l.early, earlyFrame{from, l.hold(from.ID, frame)})
}

// hold copies a node's frame until this member catches up. A node that is too far ahead fails the group.
func (l *lane) hold(peer int, frame *wire.Frame) wire.Waiting {
	backlog := l.backlogs[peer]
	if backlog == nil {
		backlog = &wire.Backlog{}
		l.backlogs[peer] = backlog
	}
	held := backlog.Hold(frame)
	if limit := l.service.MaxBacklogBytes; backlog.Bytes > limit && !l.overrun {
		l.overrun = true
		cause := status.Errorf(status.Resource, "%s holds more than the limit of %d bytes for collectives and messages that %s has begun "+
			"and it has not; wait for earlier calls before starting more", l.site.Name(l.site.Loop.Node), limit, l.site.Name(peer))
		// The caller is in the middle of changing the group.
		l.site.Loop.Defer(func() { l.failed(cause) })
	}
	return held
}

func (l *lane) replayEarly(handle loop.Handler) {
	early := l.early
	l.early = nil
	for i := range early {
		if err := handle(early[i].from, &early[i].Frame); err != nil {
			early[i].from.Break(err)
		}
		early[i].Drop()
	}
}

// stop frees the transfers' buffers. From then on the lane touches the caller's memory no more, though its links may.
func (l *lane) stop() {
	for _, running := range l.running {
		running.release()
	}
	l.abandoned = true
	l.running, l.early = nil, nil
}
