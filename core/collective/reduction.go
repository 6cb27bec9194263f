package collective

import (
	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	// A chunk is reduced and sent back while it is still in cache.
	maxChunkBytes = 128 << 10
	minChunkBytes = 16 << 10
)

// reduction is a large all-reduce. Each member owns a run of the chunks: the others send it theirs,
// and it folds them in rank order, straight into its output, and sends that back.
type reduction struct {
	*operation
	input, output      []byte
	chunkBytes, chunks int
	// This member has folded its chunks up to folded, and owns those up to end.
	folded, end int
}

// lanes are an exchange's places in the two runs of chunks that it carries.
type lanes struct {
	// In the other member's run: the next chunk to send, the next result to come, and the run's end.
	contributed, answered, end int
	// In this member's run: the next contribution to come, and the next result to send.
	taken, returned int
	held            fifo.Queue[*buffer.Buffer] // contributions that wait for another member's
}

func newReduction(o *operation) *reduction {
	r := &reduction{operation: o, input: o.call.Inputs[0].Data, output: o.call.Outputs[0].Data, chunkBytes: maxChunkBytes}
	// Smaller chunks give every member a share, and let a medium tensor's two hops overlap.
	for r.chunkBytes > minChunkBytes && len(r.input) < 4*len(o.exchanges)*r.chunkBytes {
		r.chunkBytes /= 2
	}
	r.chunks = (len(r.input) + r.chunkBytes - 1) / r.chunkBytes
	r.folded, r.end = r.run(o.group.customer.Rank)
	return r
}

func (r *reduction) run(owner int) (first, end int) {
	return r.chunks * owner / len(r.exchanges), r.chunks * (owner + 1) / len(r.exchanges)
}

func (r *reduction) chunk(of []byte, index int) []byte {
	return of[index*r.chunkBytes : min((index+1)*r.chunkBytes, len(of))]
}

func (r *reduction) openLanes(x *exchange) {
	first, end := r.run(x.member)
	x.lanes = lanes{contributed: first, answered: first, end: end, taken: r.folded, returned: r.folded}
	x.awaited = end - first + r.end - r.folded
	r.unfinished += 2 * x.awaited
}

// next sends results first: they are hot in cache, and each is the other member's credit for one more chunk.
// The window bounds what a member has sent to one owner and not had back, and so what the owner holds.
func (r *reduction) next(x *exchange, frame *wire.Frame) bool {
	switch {
	case x.returned < r.folded:
		frame.Header, frame.Payload = r.header(kindResult, x.returned), r.chunk(r.output, x.returned)
		x.returned++
	case x.contributed < x.end && (x.contributed-x.answered)*r.chunkBytes < x.stream.WindowBytes():
		frame.Header, frame.Payload = r.header(kindContribution, x.contributed), r.chunk(r.input, x.contributed)
		x.contributed++
	default:
		return false
	}
	return true
}

func (r *reduction) take(x *exchange, frame *wire.Frame) error {
	index := int(frame.Chunk)
	isResult := frame.Kind == kindResult && index == x.answered && index < x.contributed
	isContribution := frame.Kind == kindContribution && index == x.taken && index < r.end
	if !isResult && !isContribution || len(frame.Payload) != len(r.chunk(r.input, index)) {
		return wire.Malformed("%v got chunk %d out of turn", &r.call, index)
	}
	if isResult {
		copy(r.chunk(r.output, index), frame.Payload)
		x.answered++
		x.stream.Wake()
		return nil
	}
	x.taken++
	if r.allHave(index) {
		r.foldNext(x, frame.Payload)
		return nil
	}
	held, err := r.group.customer.Node.Engine.Pool.Copy(frame.Payload)
	if err != nil {
		r.group.fail(err)
		return nil
	}
	x.held.Push(held)
	return nil
}

func (r *reduction) allHave(index int) bool {
	for member := range r.exchanges {
		if member != r.group.customer.Rank && r.exchanges[member].taken <= index {
			return false
		}
	}
	return true
}

// foldNext reads the last contribution where it arrived. Each member's come in order, so chunks fill in order.
func (r *reduction) foldNext(last *exchange, payload []byte) {
	rank := r.group.customer.Rank
	r.fold(r.chunk(r.output, r.folded), func(member int) []byte {
		switch member {
		case rank:
			return r.chunk(r.input, r.folded)
		case last.member:
			return payload
		}
		return (*r.exchanges[member].held.At(0)).Data
	})
	r.folded++
	for member := range r.exchanges {
		if x := &r.exchanges[member]; member != rank {
			if x != last {
				x.held.Pop().Release()
			}
			x.stream.Wake()
		}
	}
}
