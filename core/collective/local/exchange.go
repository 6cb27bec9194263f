package local

import (
	"math"
	"slices"
	"sync/atomic"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	// laneCount bounds a group's exchanges. Further calls go in frames.
	laneCount = 64
	// A piece is written by one core and read by another while it is in cache.
	maxPieceBytes = 128 << 10
	// depth is how many rounds a member may stage ahead of its slowest reader.
	depth = 4
	// Below these sizes, of a piece and of what one member reads from another, a system call costs more than it saves.
	minReadPieceBytes = 32 << 10
	minReadBytes      = 128 << 10
)

// Way is how the others get a member's data.
type Way uint8

// The ways.
const (
	// InPlace data lies in the arena, and is used where it is.
	InPlace Way = iota
	// Direct data is read from the member's process by the kernel.
	Direct
	// Staged data is copied to the arena by its member, a piece at a time.
	Staged
)

// lane is a member's progress in one exchange. It keeps its stamp after the exchange, until the next one takes it.
type lane struct {
	stamp atomic.Uint64
	// The rounds for which the member has staged its data, and taken the others' data.
	staged, consumed atomic.Int64
	// refused says that it could not read some process, and waits for staging.
	refused atomic.Bool
	// quit says that it has left in mid-call, so its memory may hold anything.
	quit atomic.Bool
	_    [lineBytes - 32]byte
}

// Pattern is the shape of a call's traffic, which all members agree on.
type Pattern uint8

// The patterns.
const (
	// CopySame sends the same data to every member that gets any, and CopyEach sends each its own.
	CopySame Pattern = iota
	CopyEach
	// Fold combines what a member gets, in rank order.
	Fold
	// FoldAndReturn then writes the result over each piece that went into it. Data that moves to another core and
	// back this way never has two holders, which makes it several times as fast as a result that all read.
	FoldAndReturn
)

// Exchange is one member's part in a large call. It goes in rounds, each of one piece from every member.
type Exchange struct {
	// Sends and Receives are what goes to each member, and where each one's data goes. A fold goes to this member's
	// own entry of Receives, and with FoldAndReturn the other entries take the others' results.
	Sends, Receives [][]byte
	// Whole is set for a FoldAndReturn whose Sends and Receives are the same parts of one tensor.
	Whole    []byte
	Pattern  Pattern
	Op       reduce.Op
	DType    tensor.DType
	Priority int32

	group    *Group
	index    int
	lane     *lane
	inUse    bool
	finisher Finisher

	way        Way
	staging    *arena.Block // nil if the data is in place
	pieceBytes int
	// The rounds in which this member has something to send, and to receive.
	sendRounds, rounds         int
	staged, consumed, gathered int
	refused                    bool

	peers   []peer
	sources [][]byte
}

// Finisher hears that an exchange has ended, with the way that this member's data went, and the bytes that moved.
type Finisher interface {
	Exchanged(way Way, sent, received int)
}

// peer is another member's part in an exchange.
type peer struct {
	lane  *lane
	stamp uint64
	way   Way
	// data is for InPlace, and address for Direct.
	data, staging []byte
	address       uint64

	// Its lane, as last seen.
	staged, consumed int
	refused, present bool
}

// NewExchange is nil if the group has none to give. The caller fills in its exported fields, and then calls Prepare.
func (g *Group) NewExchange() *Exchange {
	if last := len(g.idle) - 1; last >= 0 {
		x := g.idle[last]
		g.idle = g.idle[:last]
		x.inUse = true
		return x
	}
	if !g.Ready() || len(g.exchanges) == laneCount {
		return nil
	}
	count, index := len(g.members), len(g.exchanges)
	x := &Exchange{
		Sends: make([][]byte, count), Receives: make([][]byte, count), peers: make([]peer, count), sources: make([][]byte, count),
		group: g, index: index, lane: &g.own.lanes[index], inUse: true,
	}
	g.exchanges = append(g.exchanges, x)
	return x
}

// Release ends an exchange that will not be started. No member may start it.
func (x *Exchange) Release() {
	if x.staging != nil {
		x.group.memory.putStaging(x.staging)
	}
	x.staging = nil
	x.Whole = nil
	x.finisher = nil
	x.inUse = false
	clear(x.Sends)
	clear(x.Receives)
	clear(x.sources)
	x.group.idle = append(x.group.idle, x)
}

// quit ends an exchange that has been offered. A member that is stopped in the middle of a piece will finish that piece
// whenever it runs again, so whatever it may write is put out of use.
func (x *Exchange) quit() {
	x.lane.quit.Store(true)
	arena.Fence()
	if x.staging != nil {
		x.group.memory.retireStaging(x.staging)
		x.staging = nil
	} else if x.Pattern == FoldAndReturn {
		x.group.memory.region.Withdraw(x.Whole)
	}
	x.Release()
}

// Prepare chooses the way, and appends what the others need to know to the offer of the given number.
// If memory is short it releases the exchange, and returns false.
func (x *Exchange) Prepare(number uint64, fields wire.Fields) (_ wire.Fields, prepared bool) {
	g := x.group
	x.pieceBytes = min(maxPieceBytes, stagingBytes/depth/x.columns()&^(payloadAlign-1))
	x.chooseWay()
	var stagingRef arena.Ref
	// Direct data has staging too, which takes over if a read fails.
	if x.way != InPlace {
		if x.staging = g.memory.takeStaging(); x.staging == nil {
			x.Release()
			return fields, false
		}
		stagingRef = x.staging.Ref
	}
	x.resetLane(g.salt + number)
	if x.mayStage() {
		x.stage() // so that the others can begin as soon as they agree
	}
	fields = fields.Int(x.index).Int(int(x.way)).Int(int(stagingRef))
	for position := range x.Sends {
		fields = fields.Int(x.placeOf(x.outgoing(position)))
	}
	return fields, true
}

// columns is the number of pieces that a round may stage.
func (x *Exchange) columns() int {
	if x.Pattern == CopySame {
		return 1
	}
	return len(x.peers) - 1
}

func (x *Exchange) chooseWay() {
	g := x.group
	largest, inPlace, readable := 0, true, !g.unreadable
	for position := range x.Sends {
		if data := x.outgoing(position); len(data) > 0 {
			_, found := g.memory.region.Locate(data)
			largest = max(largest, len(data))
			inPlace = inPlace && found
			readable = readable && g.members[position].neighbor.PeerDirect()
		}
	}
	x.sendRounds = x.pieces(largest)
	if x.Pattern == FoldAndReturn { // The others write what they have read.
		inPlace = inPlace && g.memory.region.IsBlock(x.Whole)
		readable = false
	}
	switch {
	case inPlace:
		x.way = InPlace
	case readable && !x.stagingIsFaster() && largest >= minReadBytes && x.pieceBytes >= minReadPieceBytes:
		x.way = Direct
	default:
		x.way = Staged
	}
}

// stagingIsFaster holds where the owner's copy runs beside the reader's, and the reader can claim what it reads.
func (x *Exchange) stagingIsFaster() bool {
	return x.group.OwnsCore && buffer.ReadersClaim() && x.hasOneReader()
}

// hasOneReader reports whether each staged piece is for one member alone.
func (x *Exchange) hasOneReader() bool { return x.Pattern != CopySame || len(x.peers) == 2 }

func (x *Exchange) placeOf(data []byte) int {
	switch x.way {
	case InPlace:
		ref, _ := x.group.memory.region.Locate(data)
		return int(ref)
	case Direct:
		return int(arena.Address(data))
	}
	return 0
}

// resetLane changes the stamp first. A member that reads the counters and then the old stamp has read the old counters.
func (x *Exchange) resetLane(stamp uint64) {
	x.staged, x.consumed, x.gathered = 0, 0, 0
	x.lane.stamp.Store(stamp)
	x.lane.staged.Store(0)
	x.lane.consumed.Store(0)
	if x.refused {
		x.refused = false
		x.lane.refused.Store(false)
	}
}

// Meet takes the number of another member's offer, and what Prepare appended to it.
func (x *Exchange) Meet(position int, number uint64, prepared []byte) error {
	g, other, reader := x.group, &x.group.members[position], wire.Read(prepared)
	p := &x.peers[position]
	*p = peer{lane: &other.control.lanes[reader.Int(laneCount-1)], stamp: g.salt + number, way: Way(reader.Int(int(Staged)))}
	stagingRef := reader.Int(math.MaxInt)
	place := 0
	for range g.rank + 1 {
		place = reader.Int(math.MaxInt)
	}
	err := reader.Err()
	switch bytes := len(x.incoming(position)); {
	case err != nil || bytes == 0:
	case p.way != InPlace:
		p.address = uint64(place)
		p.staging, err = other.neighbor.ResolveWritable(arena.Ref(stagingRef), stagingBytes)
	case x.Pattern == FoldAndReturn:
		p.data, err = other.neighbor.ResolveWritable(arena.Ref(place), bytes)
	default:
		p.data, err = other.neighbor.Resolve(arena.Ref(place), bytes)
	}
	return err
}

// Start follows a Meet with every other member. Group.Step does the work, and tells finisher at the end.
func (x *Exchange) Start(finisher Finisher) {
	g := x.group
	x.finisher = finisher
	x.rounds = 0
	for _, data := range x.Receives {
		x.rounds = max(x.rounds, x.pieces(len(data)))
	}
	before := len(g.running)
	for before > 0 && g.running[before-1].Priority < x.Priority {
		before--
	}
	g.running = slices.Insert(g.running, before, x)
}

// Step does a round of the most urgent exchange that can go on, and reports whether there was one.
func (g *Group) Step() bool {
	for i, x := range g.running {
		progressed := x.step()
		if progressed {
			g.wakeSleepers()
		}
		if x.isDone() {
			finisher := x.finisher
			sent, received := x.traffic()
			g.running = slices.Delete(g.running, i, i+1)
			x.Release()
			finisher.Exchanged(x.way, sent, received)
			return true
		}
		if progressed {
			return true
		}
	}
	return false
}

func (x *Exchange) traffic() (sent, received int) {
	for position := range x.others {
		sent += len(x.Sends[position])
		received += len(x.incoming(position))
		if x.Pattern == FoldAndReturn {
			sent += len(x.Receives[x.group.rank])
			received += len(x.Receives[position])
		}
	}
	return sent, received
}
