package shard

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/rows"
)

// policy is how pushes become updates, and when a pull may be answered.
type policy interface {
	// pushChunk takes one chunk of a push that is not staged. chunk counts from the shard's first.
	pushChunk(from *member, chunk int, pushed *protocol.Push) error
	// pushWhole takes a push that has all arrived. decided follows once its fate is known.
	pushWhole(p *push) error
	decided(p *push)
	// handle takes an event that only this policy knows.
	handle(from *member, body any) error
	// moved follows every change of a member's pulls.
	moved(reader *member)
	// answerable reports whether the next piece of a member's oldest pull may go.
	answerable(reader *member) bool
	// advance acts on all that has changed. It reports whether a round is open.
	advance() bool
	// awaited lists the nodes that a member waits for.
	awaited(asker *member) []int
	// wait describes the oldest wait, and when it began if that is known.
	wait() (nodes []int, since int64)
	// restore takes up from a replicated shard's ledger, once the membership is known.
	restore()
	free()
}

// Shard is one part of a key.
type Shard struct {
	scope
	filled    int // chunks
	queue     queue
	policy    policy
	certifier *certifier // nil unless pushes are staged
	active    bool
	// doubting is set while a replicated shard waits for a Resolution.
	doubting bool
	inquiry  inquiry
}

// New makes the shard of the part at index in the layout. It takes only Fill until it has every chunk.
func New(group *Group, layout *protocol.Layout, index int) *Shard {
	return newShard(group, newContents(group.Workspace, layout, index))
}

func newShard(group *Group, of contents) *Shard {
	s, layout := &Shard{scope: scope{group: group, contents: of}}, of.layout
	for position := range group.Members {
		s.members = append(s.members, s.newMember(position))
	}
	s.queue.scope = &s.scope
	s.queue.adds = group.Async && !layout.IsReduction()
	if s.queue.adds {
		s.policy = &asynchronous{scope: &s.scope, queue: &s.queue}
	} else {
		s.policy = newSynchronous(&s.scope, &s.queue)
	}
	if layout.Staged(&group.GroupSpec) {
		s.certifier = &certifier{scope: &s.scope, decided: s.policy.decided}
	}
	return s
}

// Step handles one event, and adds to effects. An error means that the sender broke the protocol.
func (s *Shard) Step(event Event, effects *Effects) error {
	if s.failed {
		return nil
	}
	s.now = event.Now
	s.effects = effects
	from := s.members[event.Member]
	if s.replicated() {
		from.incarnation = s.group.Incarnations[from.position]
		if handled, err := s.handleReplication(from, event); handled {
			s.advance()
			return err
		}
	}
	if s.filled < s.part.Chunks {
		return s.stepUnfilled(from, event.Body)
	}
	if _, writable := event.Body.(Writable); writable {
		if answered := s.answer(from); !answered {
			return nil
		}
	}
	err := s.handle(from, event)
	s.advance()
	return err
}

func (s *Shard) stepUnfilled(from *member, body any) error {
	switch body := body.(type) {
	case *protocol.Fill:
		switch {
		case s.dense != nil && len(body.Data) != 0 && len(body.Data) != s.dense.ChunkBytes(s.filled, s.layout.Spec.DType):
			return wire.Malformed("chunk %d of key %s was created at the wrong size", s.part.First+s.filled, s.layout.Name)
		case s.table != nil && !s.check(s.table.Err()):
		case s.replicated():
			s.queue.proposeMessage(body, nil)
		case s.dense != nil:
			s.check(s.dense.Fill(body.Data))
		}
		s.filled++
		s.queue.loading = body.Loading
	case Departed, Joining, Changed, *protocol.Inquire, *protocol.Received:
		// Nobody has pushed yet.
	default:
		return wire.Malformed("rank %d used key %s before it was created", s.node(from.position), s.layout.Name)
	}
	return nil
}

func (s *Shard) handle(from *member, event Event) error {
	switch body := event.Body.(type) {
	case Writable, Changed:
	case *protocol.Push:
		return s.push(from, body)
	case *protocol.PushRows:
		return s.pushRows(from, body)
	case *protocol.Pull:
		s.pull(from, pull{bound: body.Round, priority: body.Priority})
	case *protocol.PullRows:
		return s.pullRows(from, body)
	case *protocol.Inquire:
		s.send(from.position, &protocol.Awaited{Nodes: s.policy.awaited(from)})
	case *protocol.Detach:
		s.members[from.position] = s.newMember(from.position)
	case Departed:
		return s.depart(from)
	case Updated:
		s.queue.takeBack(body.Offer)
	case *protocol.Received, *protocol.Certified:
		return s.certifier.handle(body)
	case *protocol.Ballot, *protocol.Outcome:
		return s.queue.handleVote(body)
	case *protocol.Measure:
		return s.takeNormRequest(normRequest{from, event.Ticket, protocol.Clip{Round: body.Round}, false})
	case *protocol.Clip:
		return s.takeNormRequest(normRequest{from, event.Ticket, *body, true})
	case Joining, *protocol.Forfeit, *protocol.Skip:
		return s.policy.handle(from, body)
	case *protocol.Discard, *protocol.SetClass:
		err := s.policy.handle(from, body)
		if s.replicated() {
			s.policy.advance()
			s.confirm(from, event.Ticket)
		}
		return err
	case protocol.Message:
		s.queue.request(from, event.Ticket, body)
	}
	return nil
}

func (s *Shard) push(from *member, pushed *protocol.Push) (err error) {
	chunk := pushed.Chunk - s.part.First
	if chunk == 0 {
		if from.rule, err = s.group.decode(&pushed.Rule, s.layout); err != nil {
			return err
		}
	}
	if !s.fits(chunk, pushed, from.rule.codec) {
		return wire.Malformed("key %s has no chunk %d of %d bytes in encoding %d here", s.layout.Name, pushed.Chunk, len(pushed.Data), pushed.Encoding)
	}
	if pushed.ThenPull {
		s.pull(from, pull{bound: pushed.Round.Next(), priority: pushed.Priority})
	}
	if s.certifier == nil {
		return s.policy.pushChunk(from, chunk, pushed)
	}
	if from.arriving == nil {
		from.arriving = &push{from: from, round: pushed.Round, rule: from.rule}
	}
	staged := from.arriving
	if staged.byRows || chunk != len(staged.chunks) {
		return wire.Malformed("chunk %d of key %s was pushed out of turn", pushed.Chunk, s.layout.Name)
	}
	staged.chunks = append(staged.chunks, s.hold(pushed))
	if len(staged.chunks) < s.part.Chunks || s.failed {
		return nil
	}
	return s.arrived(from)
}

func (s *Shard) fits(chunk int, pushed *protocol.Push, codec *compress.Settings) bool {
	switch {
	case s.dense == nil || chunk < 0 || chunk >= s.part.Chunks:
		return false
	case pushed.Encoding == protocol.Compressed:
		return codec != nil
	}
	return len(pushed.Data) == s.dense.ChunkBytes(chunk, s.typeOf(pushed.Encoding))
}

// readRows checks a message of rows, which follows earlier rows of the same call.
func (s *Shard) readRows(format protocol.RowFormat, data []byte, count, earlier int) (protocol.RowBatch, error) {
	if earlier+count > rows.MaxIDs/len(s.members) {
		return protocol.RowBatch{}, wire.Malformed("key %s was sent too many rows", s.layout.Name)
	}
	batch, err := format.Read(data, count)
	if err != nil {
		return batch, err
	}
	return batch, s.storage.CheckIDs(batch.IDs)
}

// pushRows collects a push, since rows are applied all at once.
func (s *Shard) pushRows(from *member, pushed *protocol.PushRows) error {
	if from.arriving == nil {
		from.arriving = &push{from: from, round: pushed.Round, byRows: true}
	}
	collected, dtype := from.arriving, s.typeOf(pushed.Encoding)
	if !collected.byRows {
		return wire.Malformed("rows of key %s came in the middle of a push", s.layout.Name)
	}
	given, err := s.readRows(s.layout.PushFormat(dtype), pushed.Data, pushed.Count, collected.rows.Len())
	if err != nil {
		return err
	}
	s.check(collected.rows.Append(s.group.Pool, s.layout.Form, dtype, given))
	if s.failed || !pushed.Last {
		return nil
	}
	if collected.rule, err = s.group.decode(&pushed.Rule, s.layout); err != nil {
		return err
	}
	return s.arrived(from)
}

// arrived hands on a push that is now whole here.
func (s *Shard) arrived(from *member) error {
	whole := from.arriving
	if err := s.policy.pushWhole(whole); err != nil {
		return err
	}
	from.arriving = nil
	if s.certifier != nil && len(s.layout.Parts) > 1 && !from.deposited {
		s.certifier.received(whole)
		return nil
	}
	whole.fate = counts
	s.policy.decided(whole)
	return nil
}

func (s *Shard) pull(reader *member, asked pull) {
	reader.pulls.Push(asked)
	s.policy.moved(reader)
}

func (s *Shard) pullRows(reader *member, asked *protocol.PullRows) error {
	batch, err := s.readRows(protocol.IDFormat, asked.Data, len(asked.Data)/8, len(reader.asking))
	if err != nil {
		return err
	}
	if reader.asking == nil {
		reader.asking = s.group.takeIDList()
	}
	reader.asking = append(reader.asking, batch.IDs...)
	if asked.Last {
		s.pull(reader, pull{bound: asked.Round, priority: asked.Priority, byRows: true, ids: reader.asking})
		reader.asking = nil
		s.expectPull(reader)
	}
	return nil
}

func (s *Shard) answerable(reader *member) bool {
	return reader.pulls.Len() > 0 && s.policy.answerable(reader) && s.hasPulled(reader)
}

// answer makes the next piece of a member's oldest pull, and reports whether there was one.
func (s *Shard) answer(reader *member) bool {
	if !s.answerable(reader) {
		reader.woken = false
		return false
	}
	pieces := s.part.Chunks
	var memory *buffer.Buffer
	var codec *compress.Settings
	if oldest := reader.oldestPull(); oldest.byRows || s.dense == nil {
		format := s.layout.ValueFormat()
		first, end := format.Span(reader.answered, len(oldest.ids))
		var err error
		memory, err = s.group.Pool.Get(format.Bytes(end - first))
		if !s.check(err) {
			return false
		}
		s.storage.ReadRows(oldest.ids[first:end], memory.Data)
		if s.tiered() && !s.check(s.table.Err()) {
			memory.Release()
			return false
		}
		pieces = format.Frames(len(oldest.ids))
	} else {
		memory, codec = s.dense.Read(reader.answered)
	}
	s.effects.Answer = protocol.Value{Credit: reader.credit, Codec: codec.Encoded(), Data: memory.Data}
	s.effects.Memory = memory
	reader.told = reader.credit
	reader.answered++
	if reader.answered == pieces {
		if s.replicated() && !s.queue.adds {
			reader.untaken.Push(reader.oldestPull().bound)
		}
		if !s.tiered() { // A disk may still be working from the ids.
			s.group.giveIDList(reader.oldestPull().ids)
		}
		reader.finishPull()
	}
	s.policy.moved(reader)
	return true
}

func (s *Shard) depart(leaver *member) error {
	leaver.retire()
	s.policy.moved(leaver)
	if s.certifier != nil && len(s.layout.Parts) > 1 {
		s.certifier.ended(leaver.position)
	}
	if !s.group.Elastic {
		return nil
	}
	s.members[leaver.position] = s.newMember(leaver.position)
	return s.policy.handle(leaver, Departed{})
}

// advance applies what is complete, and lets every member act on that.
func (s *Shard) advance() {
	s.active = s.policy.advance()
	s.queue.run()
	if y, is := s.policy.(*synchronous); is && len(y.clipping.requests) > 0 && !s.failed {
		s.active = y.answerNormRequests() || s.active
	}
	s.active = s.active || s.replicated() && s.queue.busy()
	for _, m := range s.members {
		if s.failed {
			return
		}
		s.active = s.active || m.pulls.Len() > 0
		if s.replicated() {
			m.credit.Committed = s.copy.ledger.Next
		}
		switch {
		case s.answerable(m):
			if !m.woken {
				s.effects.Readable = append(s.effects.Readable, Readable{m.position, m.oldestPull().priority, !m.begun})
				m.woken, m.begun = true, true
			}
		case m.owedCredit():
			m.told = m.credit
			s.send(m.position, new(m.credit))
		}
	}
}

// Active reports whether the end of a member's step may let the shard advance, or it has something to commit.
func (s *Shard) Active() bool { return s.active }

// Wait lists the nodes that the oldest open round or pull waits for. since is zero if it is unknown.
func (s *Shard) Wait() (nodes []int, since int64) { return s.policy.wait() }

// Free gives back all memory but a Copy's. The shard takes no more events.
func (s *Shard) Free() {
	s.failed = true
	for _, m := range s.members {
		m.retire()
	}
	s.certifier.free()
	s.policy.free()
	s.queue.free()
	if !s.replicated() {
		s.storage.Free()
	}
}
