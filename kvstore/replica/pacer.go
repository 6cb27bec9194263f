package replica

// Pacer is a State whose objects may have to wait for a disk. It calls Log.Resume whenever a wait may have ended.
//
// A follower that waits sends no acknowledgement. So a slow disk holds up its primary's commits or fill, and nothing piles up.
type Pacer interface {
	// Prepared reports whether a committed record can be applied without waiting. A primary is not asked, since its
	// proposer has made sure of that.
	Prepared(partition int, record Record) bool
	// Congested reports whether a learner should be sent no more of an object for now.
	Congested(partition int, object uint64) bool
}

// pacedSnapshot is a Snapshot that may have to wait too.
type pacedSnapshot interface{ Ready() bool }

// Resume goes on with all that was waiting for the Pacer, or for a snapshot.
func (l *Log) Resume() {
	if l.stopped {
		return
	}
	for _, r := range l.replicas {
		if r != nil && r.follower != nil && r.follower.paused {
			l.mark(r)
		}
	}
	if l.fill != nil {
		l.fill.learner.wake()
	}
}

// mustWait reports whether the follower's next step would wait for the disk, and holds back its acknowledgements meanwhile.
func (f *follower) mustWait() bool {
	pacer, paces := f.log.state.(Pacer)
	waits := false
	switch {
	case !paces:
	case !f.whole:
		waits = pacer.Congested(f.partition, f.learning)
	case f.applied < f.committed:
		waits = !pacer.Prepared(f.partition, f.at(f.applied+1).Record)
	}
	if f.paused && !waits && f.ackDue {
		f.acknowledge()
	}
	f.paused = waits
	return waits
}

func (f *fill) mustWait() bool {
	body, paced := f.body.(pacedSnapshot)
	return paced && !body.Ready()
}
