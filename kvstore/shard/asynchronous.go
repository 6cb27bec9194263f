package shard

import (
	"cmp"
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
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
	// rowUpdates numbers the updates of rows and the transactions, which come in the same order on all parts that vote.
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
	// refusal is set if the push that is arriving changes nothing.
	refusal error
	// committed is what the ledger had when the epoch began.
	committed protocol.Mark
}

type unit struct{ chunks, unapplied int }

// addUnit returns the number of a unit that takes so many updates.
func (m *member) addUnit(chunks, updates int) uint64 {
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
	from.progress.pushed++
	if a.repeats(from, pushed.Round.Turn, chunk) {
		return nil
	}
	if chunk == 0 {
		from.progress.refusal = a.checkClass(from, &from.rule)
	}
	of := origin{sender: from, unit: from.addUnit(1, 1), turn: pushed.Round.Turn}
	switch u := (update{origin: of, chunk: chunk, rule: from.rule, refusal: from.progress.refusal}); {
	case u.refusal == nil:
		a.accumulate(&u.gradient, chunk, pushed.Data, pushed.Encoding, u.rule.codec)
		if u.gradient != nil {
			a.queue.submit(u)
		}
	case a.replicated():
		a.queue.submit(u)
	default:
		if chunk == 0 {
			a.queue.reject(of, u.refusal)
		}
		u.applied()
	}
	return nil
}

// repeats releases a unit that an earlier epoch committed, and reports whether the one that begins at chunk is such.
func (a *asynchronous) repeats(from *member, turn uint64, chunk int) bool {
	committed := &from.progress.committed
	if int(turn)*a.part.Chunks+chunk >= committed.Chunks {
		return false
	}
	of := origin{sender: from, unit: from.addUnit(0, 1)}
	from.progress.refusal = refusalAmong(committed.Pushes, turn)
	a.queue.reject(of, from.progress.refusal)
	of.applied()
	return true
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
	if a.replicated() {
		a.commitWhole(p)
		return
	}
	from := origin{sender: p.from, unit: p.from.addUnit(a.part.Chunks, 1+len(p.chunks))}
	refusal := a.checkClass(p.from, &p.rule)
	a.queue.reject(from, refusal)
	refused := refusal != nil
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

// commitWhole makes one transaction of a push. Even one that is refused is voted on, so that all parts commit the same pushes.
func (a *asynchronous) commitWhole(p *push) {
	if a.repeats(p.from, p.round.Turn, 0) {
		p.release()
		return
	}
	from := origin{sender: p.from, unit: p.from.addUnit(a.part.Chunks, 1), turn: p.round.Turn}
	t := &transaction{
		rowUpdate: rowUpdate{origin: from, number: protocol.Round{Turn: a.rowUpdates}, rule: p.rule},
		gradients: make([]*buffer.Buffer, len(p.chunks)), refusal: a.checkClass(p.from, &p.rule),
		done: func(refusal error) {
			a.queue.reject(from, refusal)
			from.applied()
		},
	}
	a.rowUpdates++
	if p.byRows {
		t.pushes = rowsOf([]*push{p})
	}
	for chunk := 0; chunk < len(p.chunks) && !a.failed; chunk++ {
		a.fold(&t.gradients[chunk], chunk, &p.chunks[chunk], p.rule.codec)
	}
	release := func() {
		p.release()
		t.release()
	}
	a.queue.exclusive(func() bool {
		if a.failed || !a.queue.transact(t) {
			return false
		}
		release()
		return true
	}, release)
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
		a.queue.reject(from, refusal)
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
func (a *asynchronous) adopt(next choice) (agreed bool) {
	c := &a.choice
	if next.class != c.class && next.by != c.by && (next.changes == c.changes || next.changes == 0) {
		return false
	}
	if next.changes == 0 {
		return true
	}
	if a.replicated() && (next.class != c.class || next.changes != c.changes) {
		a.queue.proposeMessage(&protocol.Choice{By: next.by.session(), SetClass: protocol.SetClass{Class: next.class, Changes: next.changes}}, nil)
	}
	*c = next
	return true
}

// checkClass refuses a push, unless the shard adopts its class of optimizer.
func (a *asynchronous) checkClass(from *member, given *rule) error {
	own, other := choice{from, optim.ClassOf(given.optimizer), given.changes}, a.choice
	if other.by == nil && own.changes == 0 || a.adopt(own) {
		return nil
	}
	return status.Errorf(status.Mismatch,
		"workers disagree on key %s: rank %d pushed with %s, but rank %d has set %s; make the same set_optimizer calls on every worker, replacements included",
		a.layout.Name, a.node(own.by.position), cmp.Or(own.class, "no optimizer"), a.node(other.by.position), cmp.Or(other.class, "no optimizer"))
}

func (a *asynchronous) handle(from *member, body any) error {
	switch body := body.(type) {
	case *protocol.SetClass:
		a.adopt(choice{from, body.Class, body.Changes})
	case Joining:
		from.progress.head = a.fewestPushes(nil)
	}
	return nil
}

// fewestPushes is where a replacement starts: level with the slowest member that is present, and not among others.
func (a *asynchronous) fewestPushes(others []*member) int {
	fewest := math.MaxInt
	for position, m := range a.members {
		if a.group.Membership.Present(position) && !slices.Contains(others, m) {
			fewest = min(fewest, m.progress.head+m.progress.applied/a.part.Chunks)
		}
	}
	if fewest == math.MaxInt {
		return 0
	}
	return fewest
}

func (a *asynchronous) restore() {
	var newcomers []*member
	for position, m := range a.members {
		m.incarnation = a.group.Incarnations[position]
		if !a.group.Membership.Present(position) {
			continue
		}
		mark := a.copy.ledger.markOf(m.session())
		*m.progress = progress{committed: mark, applied: mark.Chunks, head: mark.Head}
		if mark.Chunks == 0 && m.incarnation > 0 {
			newcomers = append(newcomers, m)
		}
	}
	head := a.fewestPushes(newcomers)
	for _, m := range newcomers {
		m.progress.head = head
	}
	if chosen := a.copy.ledger.Choice; chosen.Changes > 0 {
		a.choice = choice{a.members[chosen.By.Member], chosen.Class, chosen.Changes}
		if !a.group.Resumed[chosen.By] {
			a.choice.by = &member{position: chosen.By.Member}
		}
	}
}

// allowance is how many pushes a reader lets others be behind it.
//
// A replacement's head on each key is taken at some moment of the others' steps, so on one key it may be ahead of its head
// on another: by the push that was in progress, and by as many as the others could make before all loops had heard of it.
// Without that much more, it could wait on one key for a member that waits for it on the next.
func (a *asynchronous) allowance(reader *member) int {
	if a.group.Incarnations[reader.position] > 0 {
		return 2*a.group.Staleness + 2
	}
	return a.group.Staleness
}

// lags reports whether a member has yet to apply what the reader's oldest pull needs for its next piece:
// all of the reader's own earlier pushes, and all but its allowance as many from each other member that is still there.
func (a *asynchronous) lags(reader *member, member int) bool {
	other, pushes := a.members[member].progress, int(reader.oldestPull().bound.Turn)
	if member != reader.position {
		if a.group.Staleness < 0 || a.group.Departures[member] != nil || !a.group.Membership.Present(member) {
			return false
		}
		pushes += reader.progress.head - other.head - a.allowance(reader)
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
