package kvstore

import (
	"io"
	"math"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

var tablePlanes = map[string]protocol.Plane{
	checkpoint.IDs: protocol.IDPlane, checkpoint.Ages: protocol.AgePlane, checkpoint.CandidateIDs: protocol.CandidateIDPlane,
	checkpoint.CandidateCounts: protocol.CandidateCountPlane, checkpoint.CandidateAges: protocol.CandidateAgePlane,
}

// describeTable adds up the servers' counts. Their optimizer state differs only if one had no room for it,
// and then it takes that of the server that went furthest.
func (e *errand) describeTable(key *entry) (total protocol.TableState, err error) {
	states := make(map[*engine.Peer]protocol.TableState, len(key.channels))
	err = e.do(func() (*core.Request, error) {
		q := e.beginQuery(new(query), e.verb+" of table "+key.name, func(from *engine.Peer, fields *wire.Reader, _ *wire.Frame) error {
			states[from] = protocol.ReadTableState(fields)
			return nil
		})
		for i := range key.channels {
			q.ask(key.channels[i].peer, &wire.Frame{Header: e.header(protocol.Describe, key.layout.ID)})
		}
		return &q.Request, nil
	})
	for i := 0; err == nil && i < len(key.channels); i++ {
		state := states[key.channels[i].peer]
		if i == 0 || state.Steps > total.Steps {
			total.State = state.State
		}
		total.Rows, total.Candidates = total.Rows+state.Rows, total.Candidates+state.Candidates
		total.Evicted, total.Bytes = total.Evicted+state.Evicted, total.Bytes+state.Bytes
	}
	return total, err
}

// readTablePlane scans one server after another. Nothing pushes meanwhile, so every plane comes in the same order.
func (e *errand) readTablePlane(key *entry, name, class string, out io.Writer) error {
	plane, found := tablePlanes[name]
	if !found {
		plane = planeNamed(name, class)
	}
	for i := range key.channels {
		scan := tableScan{errand: e, channel: &key.channels[i], plane: plane, class: class}
		for !scan.ended {
			if err := e.do(scan.askNext); err != nil {
				return err
			}
			if _, err := out.Write(e.staging); err != nil {
				return err
			}
		}
	}
	return nil
}

// tableScan is a place in one server's part of a plane.
type tableScan struct {
	errand  *errand
	channel *channel
	plane   protocol.Plane
	class   string
	cursor  int
	ended   bool
}

// askNext fills the errand's staging with the next pages.
func (s *tableScan) askNext() (*core.Request, error) {
	e, key, server := s.errand, s.channel.key, s.channel.peer
	e.staging = e.staging[:0]
	q := e.beginQuery(new(query), e.verb+" of table "+key.name, func(_ *engine.Peer, fields *wire.Reader, page *wire.Frame) error {
		s.cursor, s.ended, e.staging = fields.Int(math.MaxInt32), len(page.Payload) == 0, append(e.staging, page.Payload...)
		return nil
	})
	frame := &wire.Frame{Header: e.header(protocol.Export, key.layout.ID), Meta: wire.Fields(nil).Int(s.cursor).Text(s.class)}
	frame.Flags = uint16(s.plane)
	q.ask(server, frame)
	q.owed[server.ID] = protocol.ExportReplies
	return &q.Request, nil
}
