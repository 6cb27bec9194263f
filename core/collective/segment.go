package collective

import (
	"slices"

	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	// minWindowChunks keeps a link busy while the answer to one chunk is on its way.
	minWindowChunks = 2
	// Through shared memory, a result comes soon enough to find the memory that it overwrites still in cache.
	nearWindowBytes = 512 << 10
	hostWindowBytes = 2 << 20
)

var errOutOfTurn = wire.Malformed("a collective got a chunk out of turn, or of the wrong size")

// segment is a node's place in one tree. A leaf sends its input up. Any other node folds its children's chunks,
// and either sends that up or, as the owner, has the result.
type segment struct {
	reduction     *reduction
	index         int
	input, output []byte // nil on a server
	bytes, chunks int

	parent   *route
	children []child // in the order of folding

	// Chunks that have been folded, sent up, and whose result is known here.
	folded, sent, resolved int
	partials               fifo.Queue[*buffer.Buffer] // folded and not yet sent up
}

type child struct {
	segment *segment
	route   *route // nil for this node's own input
	merged  bool

	taken, returned int
	inPlace         int                        // of those returned, the first so many
	held            fifo.Queue[*buffer.Buffer] // contributions that wait for another child's
	results         fifo.Queue[*buffer.Buffer] // on a server, which has no output to send them from
}

func (s *segment) size(chunk int) int {
	return min(s.reduction.chunkBytes, s.bytes-chunk*s.reduction.chunkBytes)
}

func (s *segment) wideSize(chunk int) int {
	dtype := s.reduction.dtype
	return s.size(chunk) / dtype.Size() * dtype.Accumulator().Size()
}

func (s *segment) slice(of []byte, chunk int) []byte {
	return of[chunk*s.reduction.chunkBytes:][:s.size(chunk)]
}

func (s *segment) header(kind uint8, chunk int) wire.Header {
	header := s.reduction.group.header(kind, s.reduction.ticket)
	header.Key, header.Chunk = uint32(s.index), uint32(chunk)
	return header
}

func (s *segment) isLeaf() bool { return len(s.children) == 1 }

// mayContribute holds a leaf to a window of chunks whose results have yet to come, which bounds what every node
// above it holds. Between hosts each segment gets a part of the links' window by its size, so that all finish together.
func (s *segment) mayContribute() bool {
	if !s.isLeaf() || s.sent == s.chunks {
		return s.partials.Len() > 0
	}
	r, window := s.reduction, hostWindowBytes
	if r.spread > 0 {
		window = int(float64(r.networkWindowBytes()) * float64(s.bytes) / float64(r.spread))
	} else if s.parent.peer.Near() {
		window = nearWindowBytes
	}
	return s.sent-s.resolved < max(minWindowChunks, (window+r.chunkBytes/2)/r.chunkBytes)
}

func (s *segment) contribute(frame *wire.Frame) transport.Lender {
	frame.Header = s.header(kindContribution, s.sent)
	s.sent++
	if s.isLeaf() {
		frame.Payload, frame.Returnable = s.slice(s.input, s.sent-1), s.reduction.members == 2 && s.reduction.returns
		return s.reduction
	}
	return s.lend(s.partials.Pop(), frame)
}

// lend sends memory that is not the caller's, so the reduction need not wait to have it back.
func (s *segment) lend(data *buffer.Buffer, frame *wire.Frame) transport.Lender {
	frame.Payload = data.Data
	s.reduction.progress(1)
	return data
}

func (c *child) sendResult(frame *wire.Frame) transport.Lender {
	s := c.segment
	frame.Header = s.header(kindResult, c.returned)
	c.returned++
	if c.results.Len() > 0 {
		return s.lend(c.results.Pop(), frame)
	}
	if s.reduction.returns {
		frame.Payload = s.slice(s.output, c.returned-1)
	}
	return s.reduction
}

func (s *segment) takeResult(from *route, frame *wire.Frame) error {
	if from != s.parent || int(frame.Chunk) != s.resolved || s.resolved == s.sent {
		return errOutOfTurn
	}
	if s.reduction.returns {
		if len(frame.Payload) != s.size(s.resolved) {
			return errOutOfTurn
		}
		buffer.Copy(s.slice(s.output, s.resolved), frame.Payload)
	}
	s.resolve()
	from.stream.Wake()
	return nil
}

func (s *segment) resolve() {
	s.resolved++
	for i := range s.children {
		if way := s.children[i].route; way != nil {
			way.stream.Wake()
		}
	}
}

func (s *segment) takeContribution(from *route, frame *wire.Frame) error {
	var sender *child
	complete, chunk := true, int(frame.Chunk)
	for i := range s.children {
		if c := &s.children[i]; c.route == from {
			sender = c
		} else if c.route != nil && c.taken <= chunk {
			complete = false
		}
	}
	if frame.Kind != kindContribution || sender == nil || chunk != sender.taken || chunk >= s.chunks {
		return errOutOfTurn
	}
	if size := len(frame.Payload); sender.merged && size != s.wideSize(chunk) || !sender.merged && size != s.size(chunk) {
		return errOutOfTurn
	}
	// An answer in place could overtake one in a frame, so it is never the later.
	inPlace := frame.Returnable && len(s.children) == 2 && s.parent == nil && s.output != nil && sender.inPlace == chunk
	sender.taken++
	var err error
	if inPlace {
		s.foldInPlace(sender, frame)
	} else if complete {
		err = s.foldNext(sender, frame.Payload)
	} else if held, copyErr := s.pool().Copy(frame.Payload); copyErr == nil {
		sender.held.Push(held)
	} else {
		err = copyErr
	}
	if err != nil {
		s.reduction.group.fail(err)
	}
	return nil
}

// foldInPlace is for the owner in a group of two. The result goes back in the memory that the contribution came in.
func (s *segment) foldInPlace(sender *child, frame *wire.Frame) {
	r, g := s.reduction, s.reduction.group
	if g.sources = append(g.sources[:0], s.slice(s.input, s.folded), frame.Payload); sender == &s.children[0] {
		slices.Reverse(g.sources)
	}
	reduce.FoldTwice(r.op, r.dtype, frame.Payload, s.slice(s.output, s.folded), (*[2][]byte)(g.sources))
	clear(g.sources)
	frame.Kind = kindResult
	sender.route.peer.Return(frame)
	s.folded, s.resolved, sender.returned, sender.inPlace = s.folded+1, s.resolved+1, sender.returned+1, sender.inPlace+1
	r.progress(1)
}

func (s *segment) pool() *buffer.Pool { return &s.reduction.group.node.Engine.Pool }

// foldNext reads the last contribution where it arrived. Each child's come in order, so chunks fill in order.
func (s *segment) foldNext(last *child, payload []byte) error {
	g := s.reduction.group
	g.sources = g.sources[:0]
	for i := range s.children {
		switch c := &s.children[i]; {
		case c == last:
			g.sources = append(g.sources, payload)
		case c.route == nil:
			g.sources = append(g.sources, s.slice(s.input, s.folded))
		default:
			g.sources = append(g.sources, (*c.held.At(0)).Data)
		}
	}
	err := s.foldAndPass(g.sources)
	clear(g.sources)
	s.folded++
	for i := range s.children {
		if c := &s.children[i]; c != last && c.route != nil {
			c.held.Pop().Release()
		}
	}
	return err
}

func (s *segment) foldAndPass(sources [][]byte) error {
	if s.parent == nil && s.output != nil {
		defer s.resolve()
		return s.fold(s.slice(s.output, s.folded), sources)
	}
	size := s.size(s.folded)
	if s.parent != nil {
		size = s.wideSize(s.folded)
	}
	folded, err := s.pool().Get(size)
	if err != nil {
		return err
	}
	defer folded.Release()
	if s.parent != nil {
		s.partials.Push(folded.Retain())
		s.parent.stream.Wake()
		return s.fold(folded.Data, sources)
	}
	for i := range s.children {
		s.children[i].results.Push(folded.Retain())
	}
	s.resolve()
	return s.fold(folded.Data, sources)
}

// fold makes the result at the owner, and elsewhere a partial result: neither divided nor rounded.
func (s *segment) fold(into []byte, sources [][]byte) error {
	r, isOwner := s.reduction, s.parent == nil
	if isOwner && !slices.ContainsFunc(s.children, func(c child) bool { return c.merged }) {
		reduce.Fold(r.op, r.dtype, into, sources)
		return nil
	}
	wide, op := into, r.op
	for i := 0; i < len(sources) && r.dtype.IsHalf(); i++ {
		if !s.children[i].merged {
			widened, err := s.pool().Get(s.wideSize(s.folded))
			if err != nil {
				return err
			}
			defer widened.Release()
			reduce.Widen(r.dtype, widened.Data, sources[i])
			sources[i] = widened.Data
		}
	}
	if isOwner && r.dtype.IsHalf() {
		sum, err := s.pool().Get(s.wideSize(s.folded))
		if err != nil {
			return err
		}
		defer sum.Release()
		wide = sum.Data
	}
	if op == reduce.Mean {
		op = reduce.Sum
	}
	reduce.Fold(op, r.dtype.Accumulator(), wide, sources)
	if isOwner && r.op == reduce.Mean {
		reduce.Divide(r.dtype.Accumulator(), wide, r.members)
	}
	if isOwner && r.dtype.IsHalf() {
		reduce.Narrow(r.dtype, into, wide)
	}
	return nil
}

func releaseAll(queue *fifo.Queue[*buffer.Buffer]) {
	for queue.Len() > 0 {
		queue.Pop().Release()
	}
}

func (s *segment) release() {
	releaseAll(&s.partials)
	for i := range s.children {
		releaseAll(&s.children[i].held)
		releaseAll(&s.children[i].results)
	}
}
