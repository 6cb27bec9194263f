package reader

import (
	"context"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/reads"
)

// chunkWork is a run of a part's chunks.
type chunkWork struct {
	reads.Run
	pull *keyPull
}

// keyPull is one key of a call. before is the latest round that any of its parts has reached.
type keyPull struct {
	key    *protocol.Layout
	out    []byte
	before protocol.Round
}

// span is the memory of so many chunks.
func (p *keyPull) span(first, count int) []byte {
	start, _ := p.key.Grid.Span(first)
	_, end := p.key.Grid.Span(first + count - 1)
	size := p.key.Spec.DType.Size()
	return p.out[start*size : end*size]
}

// Pull copies the present value of each dense key. In a synchronous store that is the value after one round, apart from
// rows that were written by id. In an asynchronous one each chunk is whole. Keys may be of different rounds.
func (r *Reader) Pull(ctx context.Context, names []string, outs []tensor.Tensor) error {
	return r.retryOnKeys(ctx, "pull", func(c *keyCall) error {
		keys, err := c.lookup(names)
		if err != nil {
			return err
		}
		pulls := make([]keyPull, len(keys))
		for i, key := range keys {
			if key.Table != nil {
				return protocol.ErrNotDense(key.Name, "pull")
			}
			if err := key.CheckOut(key.Name, outs[i].Spec); err != nil {
				return err
			}
			pulls[i] = keyPull{key: key, out: outs[i].Data}
		}
		for err == nil && len(pulls) > 0 {
			count := togetherIn(pulls)
			err = c.pullTogether(pulls[:count])
			pulls = pulls[count:]
		}
		return err
	})
}

// togetherIn counts the keys to watch at once: one of any size, or as many distinct ones as fit one request to each host.
func togetherIn(pulls []keyPull) int {
	bytes, parts, taken := 0, 0, map[uint32]bool{}
	for i, next := range pulls {
		bytes += len(next.out)
		parts += len(next.key.Parts)
		if i > 0 && (bytes > batchBytes || parts > reads.MostParts || taken[next.key.ID]) {
			return i
		}
		taken[next.key.ID] = true
	}
	return len(pulls)
}

func (c *keyCall) pullTogether(pulls []keyPull) error {
	for i := range pulls {
		for index, place := range pulls[i].key.Parts {
			host, part, err := c.partOf(pulls[i].key, index)
			if err != nil {
				return err
			}
			host.chunks = append(host.chunks, chunkWork{reads.Run{Part: part, First: place.First, Count: place.Chunks}, &pulls[i]})
		}
	}
	watched := map[*keyHost]bool{}
	err := c.exchange(func(h *keyHost) (func() error, error) {
		if watched[h] || len(h.chunks) == 0 {
			return nil, nil
		}
		watched[h] = true
		return h.askToWatch()
	})
	if err != nil {
		return err
	}
	return c.exchange((*keyHost).askChunks)
}

func (h *keyHost) askToWatch() (receive func() error, err error) {
	var request reads.Watch
	for _, work := range h.chunks {
		request.Parts = append(request.Parts, work.Part)
	}
	return func() error {
		var watched reads.Watched
		if _, err := h.client.Receive(&watched, nil); err != nil {
			return err
		}
		if len(watched.Next) != len(h.chunks) {
			return wire.Malformed("the server at %s watches other parts than it was asked to", h.address)
		}
		for i, work := range h.chunks {
			work.pull.before = protocol.Later(work.pull.before, watched.Next[i])
		}
		return nil
	}, h.client.Send(request, nil)
}

// takeChunks removes as much of the host's work as one request holds, and gives the memory of each run.
func (h *keyHost) takeChunks() (runs []reads.Run, spans [][]byte, bytes int) {
	for len(h.chunks) > 0 {
		next := &h.chunks[0]
		run := next.Run
		run.Before = next.pull.before
		if room := batchBytes - bytes; len(next.pull.span(run.First, run.Count)) > room {
			run.Count = room / len(next.pull.span(run.First, 1))
		}
		if run.Count == 0 {
			break
		}
		runs = append(runs, run)
		spans = append(spans, next.pull.span(run.First, run.Count))
		bytes += len(spans[len(spans)-1])
		next.First += run.Count
		next.Count -= run.Count
		if next.Count == 0 {
			h.chunks = h.chunks[1:]
		}
	}
	return runs, spans, bytes
}

func (h *keyHost) askChunks() (receive func() error, err error) {
	runs, spans, bytes := h.takeChunks()
	if len(runs) == 0 {
		return nil, nil
	}
	return func() error {
		if len(spans) == 1 {
			return h.receiveInto(spans[0])
		}
		return h.receiveAndDeal(bytes, func(data []byte) {
			for _, span := range spans {
				data = data[copy(span, data):]
			}
		})
	}, h.client.Send(reads.ReadChunks{Runs: runs}, nil)
}
