package shard

import (
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// Work on a table with MaxMemory waits, in its turn, until the rows that it needs are in memory. The table asks the
// workspace's Disk for them, and the shell sends Changed when a transfer has ended.

// pullWindowFrames bounds the rows that are fetched for a pull before they are sent.
const pullWindowFrames = 32

func (c *contents) tiered() bool { return c.table != nil && c.layout.Table.Tiered() }

// arrivedFromDisk passes on whether a fetch has ended, and asks for another step if not.
func (s *scope) arrivedFromDisk(arrived bool) bool {
	s.effects.AwaitsDisk = s.effects.AwaitsDisk || !arrived
	return s.check(s.table.Err()) && arrived
}

// hasPushed reports whether the rows of the oldest task's pushes are in memory.
func (q *queue) hasPushed(pushes []*storage.RowPush) bool {
	return !q.tiered() || q.arrivedFromDisk(q.table.FetchPushes(&q.fetch, pushes))
}

// hasRequested is hasPushed for a request.
func (q *queue) hasRequested(request protocol.Message) bool {
	return !q.tiered() || q.arrivedFromDisk(q.table.FetchRequest(&q.fetch, request))
}

// hasPulled reports whether the rows of the next piece of a member's oldest pull are in memory.
func (s *scope) hasPulled(reader *member) bool {
	asked := reader.oldestPull()
	if !s.tiered() || reader.answered < asked.fetchedFrames {
		return true
	}
	if !s.arrivedFromDisk(s.table.FetchIDs(&asked.fetch, s.window(reader))) {
		return false
	}
	asked.fetchedFrames = reader.answered + pullWindowFrames
	return true
}

// window is the ids of the next few pieces of a member's oldest pull.
func (s *scope) window(reader *member) []int64 {
	format, ids := s.layout.ValueFormat(), reader.oldestPull().ids
	first, _ := format.Span(reader.answered, len(ids))
	_, end := format.Span(reader.answered+pullWindowFrames-1, len(ids))
	return ids[first:end]
}

// expectPull has the disk work on a new pull while that waits for its round.
func (s *Shard) expectPull(reader *member) {
	if s.tiered() && reader.pulls.Len() == 1 && !s.policy.answerable(reader) {
		s.table.ExpectIDs(s.window(reader))
	}
}

// Prepared reports whether Apply would not wait for the disk. If not, a transfer is running.
func (c *Copy) Prepared(record Record) bool {
	if !c.tiered() {
		return true
	}
	message, _ := record.Message()
	switch message := message.(type) {
	case *protocol.Transaction:
		return !message.ByRows || c.table.FetchSum(&c.fetch, record.Payload)
	case *protocol.Write:
		return c.table.FetchRequest(&c.fetch, message.Request)
	}
	return true
}

// Congested reports whether the disk must catch up before the copy is given more.
func (c *Copy) Congested() bool { return c.tiered() && c.table.Congested() }

// checkDisk follows each record.
func (c *Copy) checkDisk() error {
	if !c.tiered() {
		return nil
	}
	c.fetch = table.Fetch{}
	return c.table.CheckOverflow()
}
