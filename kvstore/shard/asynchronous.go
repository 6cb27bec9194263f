package shard

import (
	"cmp"
	"math"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage"
)

// asynchronous applies each push by itself, with no rounds.
type asynchronous struct {
	*scope
	queue  *queue
	choice choice
	// rowUpdates numbers the updates of rows, which come in the same order on all parts that vote.
	rowUpdates uint64
}

// progress counts a member's asynchronous pushes. They come in units: a chunk, or a push that is held whole.
type progress struct {
	// units are those after the last that was released. They may be applied in any order, and are released in order.
	units fifo.Queue[unit]
	// pushed and applied count chunks. A push of rows counts as one of every chunk.
	pushed, applied int
	// head is the pushes that a replacement is taken to have made before it joined.
	head int
	// refused is set if the push that is arriving changes nothing.
	refused bool
}

type unit struct{ chunks, unapplied int }

// addUnit returns the number of a unit that takes so many updates.
func (m *member) addUnit(chunks, updates int) uint64 {
	m.progress.pushed += chunks
	m.progress.units.Push(unit{chunks, updates})
	return m.credit.Released + uint64(m.progress.units.Len()) - 1
}

// applied ends one update of a unit.
func (m *member) applied(number uint64) {
	units := &m.progress.units
	units.At(int(number-m.credit.Released)).unapplied--
	for units.Len() > 0 && units.At(0).unapplied == 0 {
		m.progress.applied += units.Pop().chunks
		m.credit.Released++
	}
}

func (a *asynchronous) pushChunk(from *member, chunk int, pushed *protocol.Push) error {
	if chunk != from.progress.pushed%a.part.Chunks {
		return wire.Malformed("chunk %d of key %s was pushed out of turn", pushed.Chunk, a.layout.Name)
	}
	u := update{origin: origin{sender: from, unit: from.addUnit(1, 1)}, chunk: chunk, rule: from.rule}
	if chunk == 0 {
		from.progress.refused = a.refuseOtherClass(u.origin, &u.rule)
	}
	if from.progress.refused {
		u.applied()
		return nil
	}
	a.accumulate(&u.gradient, chunk, pushed.Data, pushed.Encoding, u.rule.codec)
	if u.gradient != nil {
		a.queue.submit(u)
	}
	return nil
}

func (a *asynchronous) pushWhole(p *push) error {
	if p.from.progress.pushed%a.part.Chunks != 0 {
		return wire.Malformed("rows of key %s came in the middle of a push", a.layout.Name)
	}
	return nil
}

// decided queues a push. A member's pushes are decided in the order in which it made them.
func (a *asynchronous) decided(p *push) {
	if p.fate == dropped {
		return
	}
	from := origin{sender: p.from, unit: p.from.addUnit(a.part.Chunks, 1+len(p.chunks))}
	refused := a.refuseOtherClass(from, &p.rule)
	if p.byRows {
		a.queueRows(p, from, refused)
		return
	}
	for chunk := range p.chunks {
		u := update{origin: from, chunk: chunk, rule: p.rule}
		if !refused {
			a.fold(&u.gradient, chunk, &p.chunks[chunk], p.rule.codec)
		}
		if u.gradient != nil {
			a.queue.submit(u)
		} else {
			u.applied()
		}
	}
	p.release()
	from.applied()
}

func (a *asynchronous) queueRows(p *push, from origin, refused bool) {
	u := &rowUpdate{origin: from, number: protocol.Round{Turn: a.rowUpdates}, pushes: []*storage.RowPush{&p.rows}, rule: p.rule}
	a.rowUpdates++
	if refused {
		a.queue.abstain(u.number)
		p.release()
		from.applied()
		return
	}
	a.queue.exclusive(func() bool {
		done, refusal := a.queue.applyRows(u)
		if refusal != nil {
			a.tell(p.from, &protocol.Rejected{Released: from.unit, Cause: refusal})
		}
		if done {
			p.release()
			from.applied()
		}
		return done
	}, p.release)
}

// choice is the class of optimizer that a member has for a key, and how often that member has changed it.
type choice struct {
	by      *member
	class   string
	changes uint64
}

// adopt takes a member's choice, unless it shows that two members have not made the same set_optimizer calls.
// Those that have may be at different calls, so they are compared only at the same count of changes. A member that
// has made none is never taken to be merely behind, since its gradients would be added to the weights.
func (c *choice) adopt(next choice) (agreed bool) {
	if next.class != c.class && next.by != c.by && (next.changes == c.changes || next.changes == 0) {
		return false
	}
	if next.changes > 0 {
		*c = next
	}
	return true
}

// refuseOtherClass rejects the push that begins with the given unit, unless the shard adopts its class of optimizer.
func (a *asynchronous) refuseOtherClass(from origin, given *rule) bool {
	own, other := choice{from.sender, optim.ClassOf(given.optimizer), given.changes}, a.choice
	if other.by == nil && own.changes == 0 || a.choice.adopt(own) {
		return false
	}
	a.tell(own.by, &protocol.Rejected{Released: from.unit, Cause: status.Errorf(status.Mismatch,
		"workers disagree on key %s: rank %d pushed with %s, but rank %d has set %s; make the same set_optimizer calls on every worker, replacements included",
		a.layout.Name, a.node(own.by.position), cmp.Or(own.class, "no optimizer"), a.node(other.by.position), cmp.Or(other.class, "no optimizer"))})
	return true
}

func (a *asynchronous) handle(from *member, body any) error {
	switch body := body.(type) {
	case *protocol.SetClass:
		a.choice.adopt(choice{from, body.Class, body.Changes})
	case Joining:
		// A replacement starts level with the slowest member.
		fewest := math.MaxInt
		for member, m := range a.members {
			if a.group.Membership.Present(member) {
				fewest = min(fewest, m.progress.head+m.progress.applied/a.part.Chunks)
			}
		}
		if fewest < math.MaxInt {
			from.progress.head = fewest
		}
	}
	return nil
}

// lags reports whether a member has yet to apply what the reader's oldest pull needs for its next piece:
// all of the reader's own earlier pushes, and all but Staleness as many from each other member that is still there.
func (a *asynchronous) lags(reader *member, member int) bool {
	other, pushes := &a.members[member].progress, int(reader.oldestPull().bound.Turn)
	if member != reader.position {
		if a.group.Staleness < 0 || a.group.Departures[member] != nil || !a.group.Membership.Present(member) {
			return false
		}
		pushes += reader.progress.head - other.head - a.group.Staleness
	}
	_, last := reader.needs(a.part.Chunks)
	return pushes > 0 && other.applied <= (pushes-1)*a.part.Chunks+last
}

func (a *asynchronous) answerable(reader *member) bool {
	if a.group.Staleness < 0 {
		return !a.lags(reader, reader.position)
	}
	for member := range a.members {
		if a.lags(reader, member) {
			return false
		}
	}
	return true
}

func (a *asynchronous) awaited(asker *member) []int {
	return a.nodesWhere(func(member int) bool {
		return asker.pulls.Len() > 0 && member != asker.position && a.lags(asker, member)
	})
}

func (a *asynchronous) wait() (nodes []int, since int64) {
	for i := 0; i < len(a.members) && len(nodes) == 0; i++ {
		nodes = a.awaited(a.members[i])
	}
	return nodes, since
}

func (*asynchronous) moved(*member) {}
func (*asynchronous) advance() bool { return false }
func (*asynchronous) free()         {}
