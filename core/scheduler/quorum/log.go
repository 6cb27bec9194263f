package quorum

import (
	"fmt"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
)

const (
	// partBytes bounds an entry and a packet of entries, and inflightBytes what a follower has yet to acknowledge.
	// So a long message on a slow link does not hold up the heartbeats.
	partBytes, inflightBytes = 256 << 10, 1 << 20
	maxInflightPackets       = 256
	// entryOverheadBytes is what the log spends on an entry besides its commands.
	entryOverheadBytes = 128
)

// log is a voter's copy of the log. It is in memory only: a voter that dies never comes back.
type log struct {
	*raft.MemoryStorage
	// snapshot encodes the state, which is that after the entry at applied.
	snapshot      func() []byte
	applied       uint64
	configuration *raftpb.ConfState

	// Once segmentBytes have been applied since mark, the entries up to mark are dropped. So the log holds one or two
	// segments, and a voter that is further behind gets a snapshot.
	segmentBytes, bytesSinceMark int
	mark                         uint64
}

// Snapshot is made only when a voter needs one.
func (l *log) Snapshot() (*raftpb.Snapshot, error) {
	term, err := l.Term(l.applied)
	return &raftpb.Snapshot{
		Data:     l.snapshot(),
		Metadata: &raftpb.SnapshotMetadata{Index: new(l.applied), Term: &term, ConfState: l.configuration},
	}, err
}

// restart empties the log, which now begins after a snapshot.
func (l *log) restart(after *raftpb.SnapshotMetadata) {
	must(l.ApplySnapshot(&raftpb.Snapshot{Metadata: after}))
	l.configuration = after.GetConfState()
	l.applied = after.GetIndex()
	l.mark = 0
	l.bytesSinceMark = 0
}

func (l *log) advance(past *raftpb.Entry) {
	l.applied = past.GetIndex()
	l.bytesSinceMark += len(past.GetData()) + entryOverheadBytes
}

func (l *log) compact() {
	if l.bytesSinceMark < l.segmentBytes {
		return
	}
	if l.mark > 0 {
		must(l.Compact(l.mark))
	}
	l.mark = l.applied
	l.bytesSinceMark = 0
}

func (l *log) open(self ID, electionTicks int) *raft.RawNode {
	node, err := raft.NewRawNode(&raft.Config{
		ID: uint64(self), Storage: l, Applied: l.applied, Logger: quiet{},
		HeartbeatTick: max(electionTicks/8, 1), ElectionTick: electionTicks,
		MaxSizePerMsg: partBytes, MaxInflightMsgs: maxInflightPackets, MaxInflightBytes: inflightBytes,
		// A leader that hears from no majority steps down. A voter that alone misses the leader disturbs nobody.
		CheckQuorum: true, PreVote: true,
		DisableProposalForwarding: true, StepDownOnRemoval: true,
	})
	must(err)
	return node
}

// must is for errors that only a bug can cause.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

// quiet keeps raft off the host program's stderr, and from ending its process.
type quiet struct{}

func (quiet) Debug(...any)                   {}
func (quiet) Debugf(string, ...any)          {}
func (quiet) Info(...any)                    {}
func (quiet) Infof(string, ...any)           {}
func (quiet) Warning(...any)                 {}
func (quiet) Warningf(string, ...any)        {}
func (quiet) Error(...any)                   {}
func (quiet) Errorf(string, ...any)          {}
func (quiet) Fatal(v ...any)                 { panic(fmt.Sprint(v...)) }
func (quiet) Fatalf(format string, v ...any) { panic(fmt.Sprintf(format, v...)) }
func (quiet) Panic(v ...any)                 { panic(fmt.Sprint(v...)) }
func (quiet) Panicf(format string, v ...any) { panic(fmt.Sprintf(format, v...)) }
