package quorum

import (
	"cmp"
	"maps"
	"slices"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
	"go.etcd.io/raft/v3/tracker"
)

const (
	// A candidate that has kept the leader waiting for slowTicks is chosen last.
	slowTicks = 2 * ElectionTicks
	// A voter that is leaving waits up to handoverTicks for its successor to be in place.
	handoverTicks = ElectionTicks / 2
	// A learner has caught up when it lacks fewer than lagEntries.
	lagEntries = 64
)

// office is what a voter knows only while it leads.
type office struct {
	number, term uint64
	serving      bool
	lastSession  ID // that it has proposed
	ticks        int
	settledAt    int // the last tick at which it was

	chosen []candidate
	// reviewed is set while chosen is up to date, and settled if the members are also exactly those.
	reviewed, settled bool
	changing          bool // a change of members has yet to be applied
	releasing         bool

	// These hold the tick at which the leader began to wait for each thing.
	awaited, leaving, snapshots map[ID]int
	slow                        map[ID]bool
}

func newOffice(number uint64) *office {
	return &office{number: number, awaited: map[ID]int{}, leaving: map[ID]int{}, snapshots: map[ID]int{}, slow: map[ID]bool{}}
}

func (o *office) tick() {
	o.ticks++
	if o.settled {
		o.settledAt = o.ticks
	}
	if !o.settled || o.ticks%ElectionTicks == 0 {
		o.reviewed = false
	}
}

// waited counts the ticks since it was first asked about id.
func (o *office) waited(since map[ID]int, id ID) int {
	if _, waiting := since[id]; !waiting {
		since[id] = o.ticks
	}
	return o.ticks - since[id]
}

func (o *office) isChosen(id ID) bool {
	return slices.ContainsFunc(o.chosen, func(c candidate) bool { return c.id == id })
}

// Indispensable reports whether this voter leads, and no process could take over from it.
func (v *Voter) Indispensable() bool {
	return v.Serving() && !slices.ContainsFunc(v.state.ids(), func(id ID) bool { return id != v.self && v.stays(id) })
}

// Unsettled counts the ticks for which this leader has lacked the voters that it wants.
func (v *Voter) Unsettled() int {
	if !v.Serving() || v.state.frozen() {
		return 0
	}
	return v.office.ticks - v.office.settledAt
}

// stays reports whether a session's process can be a voter.
func (v *Voter) stays(id ID) bool {
	_, can := v.state.candidate(id)
	return can
}

// govern moves the members towards those that are chosen, by one change at a time.
func (v *Voter) govern() {
	o := v.office
	if !v.Serving() || v.state.frozen() || o.reviewed && o.settled {
		return
	}
	progress := map[ID]tracker.Progress{}
	v.raft.WithProgress(func(id uint64, _ raft.ProgressType, of tracker.Progress) { progress[ID(id)] = of })
	if !o.reviewed {
		v.review(progress)
	}
	members := v.state.membership.Members
	o.settled = len(members) == len(o.chosen) && !slices.ContainsFunc(members, func(m Member) bool { return !m.Votes || !o.isChosen(m.ID) })
	if !v.state.released && !o.releasing && (o.settled || o.ticks > slowTicks) {
		o.releasing = true
		v.propose(command{kind: release})
	}
	if !o.settled && !o.changing {
		v.change(progress)
	}
}

// review chooses the voters again, and asks those that have made no offer for one.
func (v *Voter) review(progress map[ID]tracker.Progress) {
	o := v.office
	o.reviewed = true
	maps.DeleteFunc(o.slow, func(id ID, _ bool) bool { return v.state.sessions[id] == nil })
	maps.DeleteFunc(o.leaving, func(id ID, _ int) bool { return !v.isMember(id) })
	maps.DeleteFunc(o.snapshots, func(id ID, _ int) bool { return progress[id].State != tracker.StateSnapshot })
	for _, member := range v.state.membership.Members {
		if member.Votes && member.ID != v.self {
			o.slow[member.ID] = v.election.silence[member.ID] > slowTicks
		}
		// Raft sends a voter nothing more until it hears what became of its snapshot.
		if progress[member.ID].State == tracker.StateSnapshot && o.waited(o.snapshots, member.ID) >= ElectionTicks {
			v.raft.ReportSnapshot(uint64(member.ID), raft.SnapshotFailure)
			delete(o.snapshots, member.ID)
		}
	}
	o.chosen = choose(v.candidates())
	maps.DeleteFunc(o.awaited, func(id ID, _ int) bool { return !o.isChosen(id) })
	for _, each := range o.chosen {
		if member, _ := v.state.membership.Find(each.id); member.Votes {
			delete(o.awaited, each.id)
			continue
		}
		_, asked := o.awaited[each.id]
		if o.waited(o.awaited, each.id) > slowTicks && !v.caughtUp(progress, each.id) {
			o.slow[each.id] = true
		}
		if !asked && v.state.sessions[each.id].address == "" {
			v.propose(command{kind: recruit, session: each.id})
		}
	}
}

// candidates are in order of preference.
func (v *Voter) candidates() (candidates []candidate) {
	for id := range v.state.sessions {
		if each, can := v.state.candidate(id); can {
			switch {
			case id == v.self:
				each.standing = leading
			case v.office.slow[id]:
				each.standing = slow
			}
			each.vital = v.state.logic.HoldsEveryServer(each.host)
			each.outside = 1
			if v.isMember(id) {
				each.outside = 0
			}
			candidates = append(candidates, each)
		}
	}
	slices.SortFunc(candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(a.standing, b.standing), a.outside-b.outside, a.node-b.node, cmp.Compare(a.id, b.id))
	})
	return candidates
}

func (v *Voter) caughtUp(progress map[ID]tracker.Progress, id ID) bool {
	return progress[id].State == tracker.StateReplicate && progress[id].Match+lagEntries > v.log.applied && v.election.silence[id] < ElectionTicks
}

// change makes the next change. A majority is never made larger by a member that cannot answer, and a voter that can
// answer is removed only once its successor votes.
func (v *Voter) change(progress map[ID]tracker.Progress) {
	o, members := v.office, v.state.membership.Members
	for _, member := range members {
		if member.ID != v.self && (v.state.sessions[member.ID] == nil || !member.Votes && !o.isChosen(member.ID)) {
			v.proposeChange(raftpb.ConfChangeRemoveNode, member)
			return
		}
	}
	var ready []Member
	waiting := false
	for _, each := range o.chosen {
		member, is := v.state.membership.Find(each.id)
		switch address := v.state.sessions[each.id].address; {
		case !is && address != "":
			v.proposeChange(raftpb.ConfChangeAddLearnerNode, Member{ID: each.id, Address: address})
			return
		case member.Votes:
		case is && v.caughtUp(progress, each.id):
			ready = append(ready, member)
		case !o.slow[each.id]:
			waiting = true
		}
	}
	// The first voters are promoted in one go, since two are less safe than one.
	if len(ready) > 0 && (!waiting || v.state.released) {
		v.proposeChange(raftpb.ConfChangeAddNode, ready[0])
		return
	}
	v.dismissOne(progress, waiting)
}

// dismissOne removes a voter that is not chosen. The leader goes last, by handing over.
func (v *Voter) dismissOne(progress map[ID]tracker.Progress, waiting bool) {
	o := v.office
	due := func(id ID) bool {
		return !o.isChosen(id) && (!waiting || !v.stays(id) && o.waited(o.leaving, id) >= handoverTicks)
	}
	// The silent go first, so that the rest are still a majority.
	others := slices.DeleteFunc(slices.Clone(v.state.membership.Members), func(m Member) bool { return m.ID == v.self || !m.Votes })
	silent := func(m Member) int { return v.election.silence[m.ID] }
	slices.SortStableFunc(others, func(a, b Member) int { return silent(b) - silent(a) })
	for _, member := range others {
		if due(member.ID) {
			v.proposeChange(raftpb.ConfChangeRemoveNode, member)
			return
		}
	}
	for _, successor := range o.chosen {
		if member, _ := v.state.membership.Find(successor.id); member.Votes && due(v.self) && v.caughtUp(progress, member.ID) {
			v.submit()
			v.raft.TransferLeader(uint64(member.ID))
			v.followRaft()
			return
		}
	}
}

func (v *Voter) proposeChange(kind raftpb.ConfChangeType, of Member) {
	v.submit()
	v.office.changing = v.raft.ProposeConfChange(&raftpb.ConfChange{Type: &kind, NodeId: new(uint64(of.ID)), Context: []byte(of.Address)}) == nil
}
