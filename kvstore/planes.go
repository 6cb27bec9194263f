package kvstore

import (
	"io"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// batchChunks is how many chunks of a plane are in flight at once, which bounds the memory of a save or load.
const batchChunks = 32

// planeName is empty for a plane that the class does not have.
func planeName(plane protocol.Plane, class string) string {
	names := append([]string{checkpoint.Value, checkpoint.Master}, optim.SlotNames(class)...)
	if int(plane) < len(names) {
		return names[plane]
	}
	return ""
}

func planeNames(state protocol.State) (names []string) {
	for _, plane := range state.Planes {
		names = append(names, planeName(plane, state.Class))
	}
	return names
}

func planeNamed(name, class string) (plane protocol.Plane) {
	for plane < protocol.PlaneCount && planeName(plane, class) != name {
		plane++
	}
	return plane
}

// checkStateFits refuses row-wise state for a key whose chunks are not whole rows.
func checkStateFits(name string, spec tensor.Spec, class string) error {
	if optim.RowWise(class) && !protocol.HasRows(spec) {
		return status.Errorf(status.Argument, "key %s holds %v, which has no rows for the state of %s", name, spec, class)
	}
	return nil
}

// describe asks for the state of a key's first chunk, which every push updates with all the rest.
func (e *errand) describe(key *entry) (state protocol.State, err error) {
	err = e.do(func() (*core.Request, error) {
		q := e.beginQuery(new(query), e.verb+" of key "+key.name, func(_ *engine.Peer, fields *wire.Reader, _ *wire.Frame) error {
			state = protocol.ReadState(fields)
			return nil
		})
		q.ask(key.channels[0].peer, &wire.Frame{Header: e.header(protocol.Describe, key.layout.ID)})
		return &q.Request, nil
	})
	return state, err
}

// stretch is a batch of one plane's chunks, all on one server.
type stretch struct {
	*channel
	plane      protocol.Plane
	covers     int // elements of the key for each of the plane
	first, end int // within the channel's part
	data       []byte
}

// eachStretch goes through a plane in order. data is valid during the call.
func (e *errand) eachStretch(key *entry, plane protocol.Plane, class string, visit func(stretch) error) error {
	covers := 1
	if plane >= protocol.FirstSlotPlane && optim.RowWise(class) {
		covers = key.width()
	}
	for i := range key.channels {
		for first, c := 0, &key.channels[i]; first < c.part.Chunks; first += batchChunks {
			run := stretch{channel: c, plane: plane, covers: covers, first: first, end: min(first+batchChunks, c.part.Chunks)}
			_, bytes := run.span(run.end - 1)
			run.data = e.stage(bytes)
			if err := visit(run); err != nil {
				return err
			}
		}
	}
	return nil
}

// span locates a chunk in the stretch's data.
func (s stretch) span(chunk int) (first, end int) {
	size := s.plane.DType(s.key.spec.DType).Size()
	origin, _ := s.key.grid.Span(s.part.First + s.first)
	first, end = s.key.grid.Span(s.part.First + chunk)
	return (first - origin) / s.covers * size, (end - origin) / s.covers * size
}

func (s stretch) frame(kind uint8, chunk int) *wire.Frame {
	frame := &wire.Frame{Header: s.key.store.header(kind, s.key.layout.ID)}
	frame.Flags, frame.Chunk = uint16(s.plane), uint32(chunk)
	return frame
}

func (s stretch) takeChunk(_ *engine.Peer, _ *wire.Reader, frame *wire.Frame) error {
	if chunk := int(frame.Chunk); chunk >= s.first && chunk < s.end {
		first, end := s.span(chunk)
		if len(frame.Payload) == 0 || len(frame.Payload) == end-first {
			clear(s.data[first+copy(s.data[first:end], frame.Payload) : end])
			return nil
		}
	}
	return wire.Malformed("chunk %d of key %s was exported unasked, or at the wrong size", frame.Chunk, s.key.name)
}

func (e *errand) readPlane(key *entry, plane protocol.Plane, class string, out io.Writer) error {
	return e.eachStretch(key, plane, class, func(run stretch) error {
		err := e.do(func() (*core.Request, error) {
			q := e.beginQuery(new(query), e.verb+" of key "+key.name, run.takeChunk)
			for chunk := run.first; chunk < run.end; chunk++ {
				frame := run.frame(protocol.Export, chunk)
				first, end := run.span(chunk)
				frame.Meta = wire.Fields(nil).Int(end - first)
				q.ask(run.peer, frame)
			}
			return &q.Request, nil
		})
		if err == nil {
			_, err = out.Write(run.data)
		}
		return err
	})
}

// resetState drops all of a key's planes but its value.
func (e *errand) resetState(key *entry, class string, steps uint64) {
	for i := range key.channels {
		key.channels[i].peer.Post(&wire.Frame{Header: e.header(protocol.Reset, key.layout.ID), Meta: wire.Fields(nil).Text(class).Int(int(steps))})
	}
}

func (e *errand) writePlane(key *entry, plane protocol.Plane, class string, in io.Reader) error {
	return e.eachStretch(key, plane, class, func(run stretch) error {
		if _, err := io.ReadFull(in, run.data); err != nil {
			return err
		}
		return e.do(func() (*core.Request, error) {
			for chunk := run.first; chunk < run.end; chunk++ {
				frame := run.frame(protocol.Import, chunk)
				first, end := run.span(chunk)
				frame.Payload = run.data[first:end]
				run.peer.Post(frame)
			}
			// It takes its turn behind the last import, so its reply is the credit for the next batch.
			q := e.beginQuery(new(query), e.verb+" of key "+key.name, func(*engine.Peer, *wire.Reader, *wire.Frame) error { return nil })
			q.ask(run.peer, run.frame(protocol.Describe, 0))
			return &q.Request, nil
		})
	})
}
