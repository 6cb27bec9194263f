package server

import (
	"fmt"

	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/round"
	"github.com/gradwire/gradwire/kvstore/table"
)

// shard is this server's part of one key.
type shard struct {
	group            *group
	id               uint32
	name             string
	dtype            tensor.DType
	grid             placement.Grid
	part             placement.Part
	layout           *protocol.Layout
	reduction, async bool
	// width is the last dimension, and chunkRows the number of such rows in a chunk.
	width, chunkRows int

	chunks   []chunk
	table    *table.Table // nil unless the key is a table
	updating int          // updates in the chunks' queues
	line     fifo.Queue[turn]
	rowRun   rowRun
	rowIndex *rowIndex
	lent     bool // a link may have borrowed a value

	ledger  round.Ledger[sums]
	clients []*client // by member
	active  bool      // it is in group.active
}

func newShard(g *group, layout *protocol.Layout, part placement.Part) *shard {
	roll, reduction := g.roll, protocol.IsReduction(layout.Name)
	if reduction && !g.Elastic {
		roll = round.NewRoll(len(g.members)) // which has no steps: only a replacement needs them to find its place
	}
	s := &shard{
		reduction: reduction, async: g.Async && !reduction,
		group: g, id: layout.ID, name: layout.Name, dtype: layout.Spec.DType, grid: placement.GridOf(layout.Spec), part: part,
		ledger: round.New[sums](part.Chunks, roll), clients: make([]*client, len(g.members)), layout: layout, width: 1,
	}
	if shape := layout.Spec.Shape; len(shape) > 1 {
		s.width = max(1, int(shape[len(shape)-1]))
	}
	if s.chunkRows = s.grid.ChunkElements / s.width; layout.Table != nil {
		s.table, g.tables = table.New(*layout.Table, len(g.Servers)), append(g.tables, s)
	}
	for member := range s.clients {
		s.clients[member] = &client{shard: s, member: member}
	}
	return s
}

func (s *shard) pool() *buffer.Pool { return &s.group.server.node.Engine.Pool }

// bytes is the size of one of the shard's chunks in the given type.
func (s *shard) bytes(chunk int, dtype tensor.DType) int {
	return s.grid.Length(s.part.First+chunk) * dtype.Size()
}

// stateBytes is the size of one slot of a chunk's optimizer state.
func (s *shard) stateBytes(chunk int, class string) int {
	if optim.RowWise(class) {
		return s.bytes(chunk, s.dtype.Accumulator()) / s.width
	}
	return s.bytes(chunk, s.dtype.Accumulator())
}

func (s *shard) sentType(frame *wire.Frame) tensor.DType {
	if frame.Flags&protocol.Widened != 0 {
		return s.dtype.Accumulator()
	}
	return s.dtype
}

func (s *shard) checkChunk(frame *wire.Frame, dtype tensor.DType) error {
	if chunk := int(frame.Chunk); chunk >= s.part.Chunks || len(frame.Payload) != s.bytes(chunk, dtype) {
		return wire.Malformed("key %s has no chunk %d of %d bytes here", s.name, chunk, len(frame.Payload))
	}
	return nil
}

func (s *shard) create(frame *wire.Frame) error {
	if int(frame.Chunk) != len(s.chunks) {
		return wire.Malformed("chunk %d of key %s was created out of turn", frame.Chunk, s.name)
	}
	if err := s.checkChunk(frame, s.dtype); err != nil && (len(frame.Payload) > 0 || len(s.chunks) == s.part.Chunks) {
		return err
	}
	value, err := s.pool().Get(s.bytes(len(s.chunks), s.dtype))
	if err != nil {
		s.fail(err)
		return nil
	}
	clear(value.Data[copy(value.Data, frame.Payload):])
	s.chunks = append(s.chunks, chunk{value: value})
	s.group.server.denseBytes += len(value.Data)
	return nil
}

func (s *shard) fail(cause error) { s.group.fail(fmt.Errorf("key %s: %w", s.name, cause)) }

func (s *shard) handle(sender int, frame *wire.Frame) (err error) {
	switch frame.Kind {
	case protocol.Push:
		err = s.push(sender, frame)
	case protocol.Pull:
		s.clients[sender].pull(pull{bound: protocol.RoundOf(&frame.Header), priority: frame.Priority})
	case protocol.PushRows:
		err = s.clients[sender].pushRows(frame)
	case protocol.PullRows:
		err = s.clients[sender].pullRows(frame)
	case protocol.Forfeit:
		reader := wire.Read(frame.Meta)
		if failure := reader.Failure(); failure != nil {
			err = s.ledger.Forfeit(sender, protocol.RoundOf(&frame.Header), forfeit{failure, frame.Ticket})
		}
	case protocol.Forget:
		s.forget()
	case protocol.Inquire:
		s.tellAwaited(sender)
	case protocol.Describe, protocol.Export, protocol.Reset, protocol.Import:
		err = s.handleState(sender, frame)
	default:
		err = wire.Malformed("a server got a frame of kind %d", frame.Kind)
	}
	s.advance()
	return err
}

func (s *shard) push(sender int, frame *wire.Frame) error {
	pusher, encoded := s.clients[sender], frame.Flags&protocol.Encoded != 0
	if encoded && int(frame.Chunk) >= s.part.Chunks {
		return wire.Malformed("key %s has no chunk %d here", s.name, frame.Chunk)
	} else if !encoded {
		if err := s.checkChunk(frame, s.sentType(frame)); err != nil {
			return err
		}
	}
	if frame.Flags&protocol.ThenPull != 0 {
		pusher.pull(pull{bound: protocol.RoundOf(&frame.Header).Next(), priority: frame.Priority})
	}
	if s.async {
		return pusher.pushAsync(frame)
	}
	return pusher.pushSync(frame)
}

// programmed reports whether a server program's updater takes the place of the default.
func (s *shard) programmed() bool { return !s.reduction && s.group.server.program.takesUpdates() }

// advance closes what is complete, and lets every client act on that.
func (s *shard) advance() {
	if s.group.failure != nil {
		return
	}
	if !s.async {
		s.ledger.Advance(s)
	}
	waiting := len(s.ledger.Pending()) > 0
	for member := range s.clients {
		s.clients[member].update()
		waiting = waiting || s.clients[member].pulls.Len() > 0
	}
	if waiting && !s.active {
		s.active, s.group.active = true, append(s.group.active, s)
	}
}

func (s *shard) tellAwaited(asker int) {
	var awaited []int
	for member, node := range s.group.Members {
		if s.ledger.Reach(member).Before(s.ledger.Reach(asker)) || s.async && s.clients[asker].pulls.Len() > 0 && s.clients[asker].lags(member) {
			awaited = append(awaited, node)
		}
	}
	s.group.post(asker, &wire.Frame{Header: s.group.header(protocol.Awaited, s.id), Meta: wire.Fields(nil).Ints(awaited)})
}

// stranding explains why the rounds before bound can never all close, or is nil.
func (s *shard) stranding(bound round.Round) error {
	for _, member := range s.group.departed {
		if s.ledger.Reach(member).Before(bound) {
			return s.group.departure(member)
		}
	}
	return nil
}

func (s *shard) created() bool { return len(s.chunks) == s.part.Chunks }

func (s *shard) free() {
	for member := range s.clients {
		s.clients[member].retire()
	}
	if s.dropLine(); s.table != nil {
		s.table.Free()
	}
	for _, open := range s.ledger.Pending() {
		open.State.span.End(s.group.failure)
		open.State.release()
	}
	for i := range s.chunks {
		s.group.server.denseBytes -= len(s.chunks[i].value.Data)
		s.chunks[i].free()
	}
	s.chunks = nil
}

func (s *shard) freed() bool { return s.chunks == nil }
