package local

import (
	"math"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
)

// A round has up to three stages. A member counts the first two in its lane.
//
//  1. Stage: it copies a piece for each reader to its staging area, if its way is Staged.
//  2. Consume: it copies or folds a piece from each member. With FoldAndReturn it writes the result over each piece.
//  3. Gather: with FoldAndReturn, it copies the results out of its staging area, if its way is Staged.
//
// An all-reduce in place is safe because a piece is overwritten only by its result, which follows its only read.
// The member that is furthest behind can always go on, so nothing deadlocks.

// others yields the other members.
func (x *Exchange) others(yield func(position int, p *peer) bool) {
	for position := range x.peers {
		if position != x.group.rank && !yield(position, &x.peers[position]) {
			return
		}
	}
}

func (x *Exchange) outgoing(position int) []byte {
	if position == x.group.rank {
		return nil
	}
	return x.Sends[position]
}

// incoming is as long as what a member has for this one.
func (x *Exchange) incoming(position int) []byte {
	if x.Pattern >= Fold {
		return x.Receives[x.group.rank]
	}
	return x.Receives[position]
}

func (x *Exchange) pieces(bytes int) int { return (bytes + x.pieceBytes - 1) / x.pieceBytes }

// piece is empty after the end of data.
func (x *Exchange) piece(data []byte, round int) []byte {
	start := min(round*x.pieceBytes, len(data))
	return data[start:min(start+x.pieceBytes, len(data))]
}

// stagedPiece is where an owner's staging area has a round's piece for a reader.
func (x *Exchange) stagedPiece(staging []byte, round, owner, reader, bytes int) []byte {
	columns := x.columns()
	if reader > owner {
		reader--
	}
	return staging[(round%depth*columns+reader%columns)*x.pieceBytes:][:bytes]
}

// observe reads the others' lanes.
func (x *Exchange) observe() {
	for _, p := range x.others {
		p.staged = int(p.lane.staged.Load())
		p.consumed = int(p.lane.consumed.Load())
		p.refused = p.lane.refused.Load()
		p.present = !p.lane.quit.Load()
		if p.lane.stamp.Load() != p.stamp { // It has finished, and begun another call.
			p.consumed = math.MaxInt
			p.refused = false
			p.present = false
		}
	}
}

// stillPresent says whether what has been read from a member was its data for this call.
func (x *Exchange) stillPresent(p *peer) bool {
	arena.Fence()
	p.present = !p.lane.quit.Load() && p.lane.stamp.Load() == p.stamp
	return p.present
}

func (x *Exchange) step() (progressed bool) {
	x.observe()
	if x.mustTakeOver() {
		x.takeOver()
	}
	if x.mayStage() {
		x.stage()
		progressed = true
	}
	if x.mayConsume() {
		x.consume()
		progressed = true
		x.observe()
	}
	if x.mayGather() {
		x.gather()
		progressed = true
	}
	return progressed
}

func (x *Exchange) hasWork() bool {
	x.observe()
	return x.mustTakeOver() || x.mayStage() || x.mayConsume() || x.mayGather() || x.isDone()
}

// mustTakeOver reports whether a reader of this member's process waits for staging.
func (x *Exchange) mustTakeOver() bool {
	for position, p := range x.others {
		if x.way == Direct && p.refused && p.consumed < x.pieces(len(x.Sends[position])) {
			return true
		}
	}
	return false
}

// takeOver stages from the round of the reader that is furthest behind. Others may go on reading directly.
func (x *Exchange) takeOver() {
	x.way = Staged
	x.group.unreadable = true
	x.staged = x.sendRounds
	for position, p := range x.others {
		if p.consumed < x.pieces(len(x.Sends[position])) {
			x.staged = min(x.staged, p.consumed)
		}
	}
}

func (x *Exchange) mayStage() bool {
	if x.way != Staged || x.staged == x.sendRounds {
		return false
	}
	overwritten := x.staged - depth
	if x.Pattern == FoldAndReturn {
		return x.gathered > overwritten
	}
	for position, p := range x.others {
		if overwritten >= 0 && p.consumed <= overwritten && p.consumed < x.pieces(len(x.Sends[position])) {
			return false
		}
	}
	return true
}

func (x *Exchange) stage() {
	for position := range x.others {
		piece := x.piece(x.Sends[position], x.staged)
		buffer.Copy(x.stagedPiece(x.staging.Data, x.staged, x.group.rank, position, len(piece)), piece)
		if x.Pattern == CopySame && len(piece) > 0 {
			break
		}
	}
	x.staged++
	x.lane.staged.Store(int64(x.staged))
}

// wayFrom is how this member reads another's data now.
func (x *Exchange) wayFrom(p *peer) Way {
	if p.way == Direct && x.refused {
		return Staged
	}
	return p.way
}

func (x *Exchange) mayConsume() bool {
	if x.consumed == x.rounds {
		return false
	}
	for position, p := range x.others {
		needed := len(x.piece(x.incoming(position), x.consumed)) > 0
		if needed && (!p.present || x.wayFrom(p) == Staged && p.staged <= x.consumed) {
			return false
		}
	}
	return true
}

// consume leaves the round undone if a read fails or a member has quit. The first is tried again through staging.
func (x *Exchange) consume() {
	rank := x.group.rank
	x.sources[rank] = x.piece(x.Sends[rank], x.consumed)
	for position, p := range x.others {
		if !x.fetch(position, p) {
			x.refused = true
			x.lane.refused.Store(true)
			return
		}
	}
	if x.Pattern >= Fold {
		x.fold()
	} else {
		x.copyOut()
	}
	for position, p := range x.others {
		if len(x.sources[position]) > 0 && !x.stillPresent(p) {
			return
		}
	}
	x.consumed++
	x.lane.consumed.Store(int64(x.consumed))
}

// fetch makes a member's piece of this round a source, and returns false if the kernel would not read it.
func (x *Exchange) fetch(position int, p *peer) bool {
	g, round := x.group, x.consumed
	into := x.piece(x.incoming(position), round)
	switch way := x.wayFrom(p); {
	case len(into) == 0:
		x.sources[position] = nil
	case way == InPlace:
		x.sources[position] = x.piece(p.data, round)
	case way == Staged:
		x.sources[position] = x.stagedPiece(p.staging, round, position, g.rank, len(into))
	default:
		if x.Pattern >= Fold {
			into = g.memory.scratchFor(position, x.pieceBytes)[:len(into)]
		}
		x.sources[position] = into
		return g.members[position].neighbor.Read(into, p.address+uint64(round*x.pieceBytes)) == nil
	}
	return true
}

// mayOverwrite reports whether this member is the only reader of another's piece, and is allowed to write it.
func (x *Exchange) mayOverwrite(position int) bool {
	if position == x.group.rank {
		return false
	}
	return x.Pattern == FoldAndReturn || x.wayFrom(&x.peers[position]) == Staged && x.hasOneReader()
}

func (x *Exchange) copyOut() {
	for position, source := range x.sources {
		switch into := x.piece(x.Receives[position], x.consumed); {
		case tensor.Same(into, source):
		case x.mayOverwrite(position):
			buffer.Take(into, source)
		default:
			buffer.Copy(into, source)
		}
	}
}

func (x *Exchange) fold() {
	rank := x.group.rank
	into := x.piece(x.Receives[rank], x.consumed)
	if len(into) == 0 {
		return
	}
	// Where no result is due, writing it still serves as a buffer.Claim.
	if len(x.sources) == 2 && x.mayOverwrite(1-rank) {
		reduce.FoldTwice(x.Op, x.DType, into, x.sources[1-rank], (*[2][]byte)(x.sources))
		return
	}
	reduce.Fold(x.Op, x.DType, into, x.sources)
	for position := range x.others {
		if x.Pattern == FoldAndReturn {
			buffer.Copy(x.sources[position], into)
		} else if x.mayOverwrite(position) {
			buffer.Claim(x.sources[position])
		}
	}
}

func (x *Exchange) mayGather() bool {
	if x.Pattern != FoldAndReturn || x.gathered == x.rounds {
		return false
	}
	for _, p := range x.others {
		if p.consumed <= x.gathered {
			return false
		}
	}
	return true
}

func (x *Exchange) gather() {
	for position := range x.others {
		if into := x.piece(x.Receives[position], x.gathered); x.way == Staged {
			buffer.Copy(into, x.stagedPiece(x.staging.Data, x.gathered, x.group.rank, position, len(into)))
		}
	}
	x.gathered++
}

func (x *Exchange) isDone() bool {
	if x.consumed < x.rounds || x.Pattern == FoldAndReturn && x.gathered < x.rounds {
		return false
	}
	for position, p := range x.others {
		if x.needs(position, p) {
			return false
		}
	}
	return true
}

// needs reports whether this member has yet to read from another, or to be read by it.
func (x *Exchange) needs(position int, p *peer) bool {
	if x.Pattern == FoldAndReturn {
		return x.consumed < x.rounds || p.consumed < x.rounds
	}
	return x.consumed < x.pieces(len(x.incoming(position))) || p.consumed < x.pieces(len(x.Sends[position]))
}

// Awaited lists the positions of the members without which a started exchange cannot end.
func (x *Exchange) Awaited() (positions []int) {
	x.observe()
	for position, p := range x.others {
		if x.needs(position, p) {
			positions = append(positions, position)
		}
	}
	return positions
}
