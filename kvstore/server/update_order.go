package server

// turn is an update of one chunk, or of rows. The latter may touch any chunk, so it waits in the shard's line
// until no chunk has an update in progress, and whatever comes later waits behind it.
type turn struct {
	chunk *update
	rows  *rowUpdate
}

func (u *update) submit() {
	if s := u.shard; s.line.Len() > 0 {
		s.line.Push(turn{chunk: u})
		return
	}
	u.enqueue()
}

func (u *update) enqueue() {
	s := u.shard
	s.endRowRun()
	s.updating++
	queue := &s.chunks[u.index].queue
	if queue.Push(u); queue.Len() == 1 {
		s.runQueue(u.index)
	}
}

// dequeue ends the oldest update of a chunk.
func (s *shard) dequeue(index int) {
	s.updating--
	s.reindex(index)
	s.chunks[index].queue.Pop().recycle()
}

func (s *shard) submitRows(u *rowUpdate) {
	s.line.Push(turn{rows: u})
	s.runLine()
}

func (s *shard) runLine() {
	for s.line.Len() > 0 && s.group.failure == nil && (s.line.At(0).rows == nil || s.updating == 0) {
		if next := s.line.Pop(); next.rows != nil {
			s.finishRows(next.rows, s.applyRows(next.rows))
		} else {
			next.chunk.enqueue()
		}
	}
}

func (s *shard) dropLine() {
	for s.line.Len() > 0 {
		if dropped := s.line.Pop(); dropped.rows != nil {
			dropped.rows.release()
		} else {
			dropped.chunk.recycle()
		}
	}
}
