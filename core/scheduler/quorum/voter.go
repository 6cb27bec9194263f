// Package quorum replicates the scheduler and its sessions with etcd's raft. A Voter is a pure state machine: it has
// no I/O, clock, goroutine or randomness. Package control drives it over sockets.
//
// Every input of the scheduler is a command in the log. Every voter applies the commands, and keeps each session's
// messages until they are acknowledged. So a session resumes at a new leader with its present numbering.
// Until the job needs replication there is one voter and no log, and a command is applied at once.
//
// Invariants:
//   - Nothing reaches a session before it is committed: no message, no acknowledgement and no farewell.
//     So a leader that was cut off or frozen changes nothing.
//   - A leader serves only once it has applied an entry of its own, and with it all that earlier leaders committed.
//   - A session's message takes effect only if it has the next number.
package quorum

import (
	"errors"
	"fmt"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"

	"github.com/gradwire/gradwire/core/scheduler"
)

// ElectionTicks is how long a leader may be silent before the others replace it.
const ElectionTicks = 20

// SegmentBytes is the usual size of a segment of the log, which keeps at most two.
const SegmentBytes = 1 << 20

// Voter is one process's copy of the scheduler. It is not safe for concurrent use. Drain must follow its inputs.
type Voter struct {
	self    ID
	address string // of the founder
	state   *state
	log     log
	raft    *raft.RawNode // nil until the scheduler is replicated

	election election
	office   *office // nil unless this voter leads, or did when the job ended
	offices  uint64  // how many it has taken

	proposals []byte // commands for the next entry
	effects   []Effect
}

func newVoter(logic *scheduler.Scheduler, segmentBytes int) *Voter {
	v := &Voter{state: newState(logic), election: election{silence: map[ID]int{}, refused: map[ID]bool{}}}
	v.log = log{MemoryStorage: raft.NewMemoryStorage(), segmentBytes: segmentBytes, snapshot: v.Snapshot}
	return v
}

// NewFounder makes a job's first voter, which serves at once.
func NewFounder(logic *scheduler.Scheduler, segmentBytes int) *Voter {
	v := newVoter(logic, segmentBytes)
	v.office = newOffice(0)
	v.office.serving = true
	return v
}

// Seat gives the founder the session of its own process, and its address. It must precede replication.
func (v *Voter) Seat(self ID, address string) {
	v.self = self
	v.address = address
}

// NewRecruit makes the voter of a session's process. It has no state until a leader sends it one.
func NewRecruit(self ID, segmentBytes int) *Voter {
	v := newVoter(scheduler.NewScheduler(scheduler.Size{}, -1), segmentBytes)
	v.self = self
	v.raft = v.log.open(self, ElectionTicks)
	return v
}

// Scheduler is for reading.
func (v *Voter) Scheduler() *scheduler.Scheduler { return v.state.logic }

// Snapshot encodes the replicated state.
func (v *Voter) Snapshot() []byte { return encodeSnapshot(v.state) }

// Membership is the latest that this voter has applied.
func (v *Voter) Membership() Membership { return v.state.membership }

// Serving reports whether the sessions are this voter's.
func (v *Voter) Serving() bool { return v.office != nil && v.office.serving }

// Cause reports whether this voter knows a session to have ended, and why. Any voter's yes is final.
func (v *Voter) Cause(id ID) (cause string, ended bool) {
	if id > v.state.lastSession || v.state.sessions[id] != nil {
		return "", false
	}
	if cause, remembered := v.state.causes[id]; remembered {
		return cause, true
	}
	return "the scheduler no longer knows its session", true
}

// Direct gives the scheduler an input that does not go through the log. It does nothing once there is one.
func (v *Voter) Direct(input func(*scheduler.Scheduler)) {
	if v.raft == nil {
		input(v.state.logic)
		v.state.deliver()
		v.collect()
	}
}

// The next five do nothing unless the voter is serving. What they propose is dropped if it is deposed first.

// Open proposes a new session. Its ID means nothing until it is Opened, and is 0 if it will not be.
func (v *Voter) Open() ID {
	if !v.Serving() || v.state.frozen() {
		return 0
	}
	v.office.lastSession++
	v.propose(command{kind: openSession, session: v.office.lastSession})
	return v.office.lastSession
}

// Receive proposes a session's message. number counts the session's earlier ones. No part of a message is given twice
// between Serving and Deposed.
func (v *Voter) Receive(from ID, number uint64, body []byte) {
	for ; v.raft != nil && len(body) > partBytes; body = body[partBytes:] {
		v.propose(command{receivePart, from, number, body[:partBytes]})
	}
	v.propose(command{receive, from, number, body})
}

// Acknowledge lets the voters forget the first count messages to a session.
func (v *Voter) Acknowledge(id ID, count uint64) {
	if of := v.state.sessions[id]; of != nil && count > of.acknowledged {
		v.propose(command{kind: acknowledge, session: id, number: count})
	}
}

// End proposes the end of a session. cause completes "rank 1 was lost: ...".
func (v *Voter) End(id ID, cause string) {
	if v.Serving() && v.state.frozen() {
		v.effects = append(v.effects, Ended{id, cause}) // the other voters may be gone, and need not know
		return
	}
	v.propose(command{kind: endSession, session: id, body: []byte(cause)})
}

// Flush proposes that the scheduler send the news that it holds.
func (v *Voter) Flush() { v.propose(command{kind: flush}) }

func (v *Voter) propose(c command) {
	switch {
	case !v.Serving() || v.state.frozen():
	case v.raft == nil:
		v.state.apply(c)
		v.collect()
	default:
		v.proposals = c.appendTo(v.proposals)
		if len(v.proposals) >= partBytes {
			v.submit()
		}
	}
}

// submit makes an entry of the proposals. Raft drops it only if this voter has stopped leading, which Drain then finds.
func (v *Voter) submit() {
	if len(v.proposals) > 0 && v.inOffice() {
		_ = v.raft.Propose(v.proposals)
	}
	v.proposals = nil
}

// Step takes another voter's Packet.
func (v *Voter) Step(packet []byte) error {
	message := new(raftpb.Message)
	if err := proto.Unmarshal(packet, message); err != nil {
		return fmt.Errorf("a voter's packet is malformed: %w", err)
	}
	if v.raft == nil || ID(message.GetTo()) != v.self {
		return nil
	}
	v.submit()
	v.heard(message)
	if err := v.raft.Step(message); err != nil && !errors.Is(err, raft.ErrStepPeerNotFound) {
		return fmt.Errorf("a voter's packet was refused: %w", err)
	}
	return nil
}

// Drain does the work that the inputs have caused, and returns its effects in order.
func (v *Voter) Drain() []Effect {
	if v.raft == nil && v.state.logic.Replicated() && !v.state.over {
		v.found()
	}
	for v.raft != nil {
		v.followRaft()
		v.govern()
		v.submit()
		if !v.raft.HasReady() {
			break
		}
		v.handle(v.raft.Ready())
	}
	effects := v.effects
	v.effects = nil
	return effects
}

// found begins the log, with the present state as its snapshot and this voter as its only member.
func (v *Voter) found() {
	if own := v.state.sessions[v.self]; own != nil {
		own.address = v.address
	}
	v.state.reconfigure(Member{ID: v.self, Address: v.address, Votes: true}, true)
	v.collect()
	v.log.restart(&raftpb.SnapshotMetadata{
		Index: new(uint64(1)), Term: new(uint64(1)), ConfState: &raftpb.ConfState{Voters: []uint64{uint64(v.self)}},
	})
	must(v.log.SetHardState(&raftpb.HardState{Term: new(uint64(1)), Commit: new(uint64(1))}))
	v.raft = v.log.open(v.self, ElectionTicks)
	must(v.raft.Campaign())
	for v.raft.HasReady() {
		v.handle(v.raft.Ready())
	}
	v.office.term = v.raft.BasicStatus().GetTerm()
}

func (v *Voter) handle(ready raft.Ready) {
	if !raft.IsEmptySnap(ready.Snapshot) {
		restored, err := decodeSnapshot[state](ready.Snapshot.GetData())
		must(err)
		v.state = restored
		v.log.restart(ready.Snapshot.GetMetadata())
		v.effects = append(v.effects, Reconfigured{restored.membership})
	}
	must(v.log.Append(ready.Entries))
	for _, message := range ready.Messages {
		body, err := proto.Marshal(message)
		must(err)
		v.effects = append(v.effects, Packet{ID(message.GetTo()), body})
	}
	for _, entry := range ready.CommittedEntries {
		v.apply(entry)
		v.log.advance(entry)
	}
	v.raft.Advance(ready)
	v.log.compact()
}

func (v *Voter) apply(entry *raftpb.Entry) {
	if entry.GetType() == raftpb.EntryConfChange {
		v.applyChange(entry)
		return
	}
	commands, err := parseCommands(entry.GetData())
	must(err)
	for _, c := range commands {
		v.state.apply(c)
		v.collect()
		if c.kind == takeOffice && c.session == v.self && v.office != nil && c.number == v.office.number {
			v.serve()
		}
	}
}

func (v *Voter) applyChange(entry *raftpb.Entry) {
	change := new(raftpb.ConfChange)
	must(proto.Unmarshal(entry.GetData(), change))
	v.log.configuration = v.raft.ApplyConfChange(change)
	changed := Member{ID(change.GetNodeId()), string(change.GetContext()), change.GetType() == raftpb.ConfChangeAddNode}
	v.state.reconfigure(changed, change.GetType() != raftpb.ConfChangeRemoveNode)
	v.collect()
	if v.office != nil {
		v.office.changing = false
	}
}

// collect takes the state's effects. Those on sessions are only the serving voter's to perform.
func (v *Voter) collect() {
	for _, effect := range v.state.effects {
		_, anyones := effect.(Reconfigured)
		if anyones || v.Serving() && effect != Effect(retirement{}) {
			v.effects = append(v.effects, effect)
		}
		if _, counts := effect.(Confirmed); !counts && v.office != nil {
			v.office.reviewed = false
		}
	}
	v.state.effects = nil
}
