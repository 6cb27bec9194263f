package snapshot

import (
	"io"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// planeBytes is what a plane has for so many of a dense key's elements.
func planeBytes(key *protocol.Layout, plane protocol.Plane, class string, elements int) int {
	if plane.IsSlot() && optim.RowWise(class) {
		elements /= key.Width()
	}
	return elements * plane.DType(key.Spec.DType).Size()
}

// eachBatch goes through a dense key's plane in order. chunks has the memory of each chunk from first on, and data is all of it.
func (s *Stream) eachBatch(key *protocol.Layout, plane protocol.Plane, class string, visit func(first int, chunks [][]byte, data []byte) error) error {
	perBatch := batchBytes / wire.MaxPayloadBytes
	for first := 0; first < key.Grid.Chunks; first += perBatch {
		chunks := make([][]byte, min(perBatch, key.Grid.Chunks-first))
		start, _ := key.Grid.Span(first)
		_, end := key.Grid.Span(first + len(chunks) - 1)
		data := s.resize(planeBytes(key, plane, class, end-start))
		rest := data
		for i := range chunks {
			chunks[i] = rest[:planeBytes(key, plane, class, key.Grid.Length(first+i))]
			rest = rest[len(chunks[i]):]
		}
		if err := visit(first, chunks, data); err != nil {
			return err
		}
	}
	return nil
}

// perChunk makes a request for each chunk of a batch.
func perChunk(key *protocol.Layout, first int, chunks [][]byte, message func(chunk int, data []byte) protocol.Message) []Request {
	requests := make([]Request, len(chunks))
	for i, data := range chunks {
		requests[i] = Request{key.PartOfChunk(first + i), message(first+i, data)}
	}
	return requests
}

// ReadPlane writes a plane of a dense key to out. One that the servers lack reads as zeros.
func (s *Stream) ReadPlane(key *protocol.Layout, plane protocol.Plane, class string, out io.Writer) error {
	return s.eachBatch(key, plane, class, func(first int, chunks [][]byte, data []byte) error {
		requests := perChunk(key, first, chunks, func(chunk int, data []byte) protocol.Message {
			return &protocol.Export{Plane: plane, Chunk: chunk, Bytes: len(data)}
		})
		err := Ask(s.Servers, key, requests, func(i int, reply *protocol.Done) error {
			if len(reply.Data) != 0 && len(reply.Data) != len(chunks[i]) {
				return wire.Malformed("chunk %d of key %s was exported at the wrong size", first+i, key.Name)
			}
			clear(chunks[i][copy(chunks[i], reply.Data):])
			return nil
		})
		if err == nil {
			_, err = out.Write(data)
		}
		return err
	})
}

// WritePlane replaces a plane of a dense key.
func (s *Stream) WritePlane(key *protocol.Layout, plane protocol.Plane, class string, in io.Reader) error {
	return s.eachBatch(key, plane, class, func(first int, chunks [][]byte, data []byte) error {
		if _, err := io.ReadFull(in, data); err != nil {
			return err
		}
		return Ask[*protocol.Done](s.Servers, key, perChunk(key, first, chunks, func(chunk int, data []byte) protocol.Message {
			return &protocol.Import{Plane: plane, Chunk: chunk, Data: data}
		}), nil)
	})
}

// DescribeResiduals asks about every chunk, since one that travelled whole has kept an older rate than the rest.
func (s *Stream) DescribeResiduals(key *protocol.Layout) (byChunk []protocol.Residual, anyPresent bool, err error) {
	byChunk = make([]protocol.Residual, key.Grid.Chunks)
	err = s.eachBatch(key, protocol.ResidualPlane, "", func(first int, chunks [][]byte, _ []byte) error {
		requests := perChunk(key, first, chunks, func(chunk int, _ []byte) protocol.Message { return &protocol.DescribeResidual{Chunk: chunk} })
		return Ask(s.Servers, key, requests, func(i int, residual *protocol.Residual) error {
			byChunk[first+i] = *residual
			anyPresent = anyPresent || residual.Present
			return nil
		})
	})
	return byChunk, anyPresent, err
}

// WriteResiduals replaces the servers' residuals of a key. A nil reader stands for zeros.
func (s *Stream) WriteResiduals(key *protocol.Layout, byChunk []protocol.Residual, in io.Reader) error {
	return s.eachBatch(key, protocol.ResidualPlane, "", func(first int, chunks [][]byte, data []byte) error {
		if in == nil {
			clear(chunks)
		} else if _, err := io.ReadFull(in, data); err != nil {
			return err
		}
		return Ask[*protocol.Done](s.Servers, key, perChunk(key, first, chunks, func(chunk int, data []byte) protocol.Message {
			return &protocol.SetResidual{Chunk: chunk, Residual: byChunk[chunk], Data: data}
		}), nil)
	})
}
