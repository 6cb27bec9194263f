package quorum

import (
	"maps"
	"slices"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
)

// Raft's own timer for elections draws from the system's randomness, and cannot be hurried by a refused connection.
// So only a leader's raft is ticked. The others count for themselves, and tell raft when to forget its leader and when
// to campaign. No choice of those moments can harm raft's safety.

type election struct {
	// silence counts the ticks since each member was heard, and refused has those whose address has refused since.
	silence map[ID]int
	refused map[ID]bool
	// leader is the last that this voter knew, and predecessor the one before.
	leader, predecessor ID
	// leaderless counts the ticks since it was given up. The next campaign is at campaignAt.
	leaderless, campaignAt int
	missing                bool
}

func (v *Voter) heard(message *raftpb.Message) {
	from := ID(message.GetFrom())
	v.election.silence[from] = 0
	delete(v.election.refused, from)
	// A leader that asks for votes has been deposed. Its followers would otherwise refuse everyone theirs, while
	// its requests kept them from timing out.
	asks := message.GetType() == raftpb.MsgPreVote || message.GetType() == raftpb.MsgVote
	if status := v.raft.BasicStatus(); asks && ID(status.Lead) == from && message.GetTerm() > status.GetTerm() {
		must(v.raft.ForgetLeader())
	}
}

// Refused says that nothing listens at a member's address any more, or another process does.
func (v *Voter) Refused(id ID) {
	member, known := v.state.membership.Find(id)
	if !known || v.raft == nil {
		return
	}
	v.election.refused[id] = true
	if member.Votes && v.state.sessions[id] != nil && !v.state.frozen() {
		v.End(id, "its process ended or closed the connection")
	}
	v.watchLeader()
}

// Tick counts a twentieth of the time for an election.
func (v *Voter) Tick() {
	if v.raft == nil {
		return
	}
	e := &v.election
	maps.DeleteFunc(e.silence, func(id ID, _ int) bool { return !v.isMember(id) && id != e.leader })
	maps.DeleteFunc(e.refused, func(id ID, _ bool) bool { return !v.isMember(id) })
	for _, member := range v.state.membership.Members {
		e.silence[member.ID]++
	}
	if !v.isMember(e.leader) { // as far as this voter has applied
		e.silence[e.leader]++
	}
	if e.missing {
		e.leaderless++
	}
	if v.raft.BasicStatus().RaftState == raft.StateLeader {
		v.submit()
		v.raft.Tick()
	}
	if v.office != nil {
		v.office.tick()
	}
	v.watchLeader()
}

func (v *Voter) isMember(id ID) bool {
	_, is := v.state.membership.Find(id)
	return is
}

func (v *Voter) watchLeader() {
	e, current := &v.election, ID(v.raft.BasicStatus().Lead)
	if current != 0 {
		if current != e.leader {
			e.predecessor = e.leader
			e.leader = current
		}
		if current == v.self || !e.refused[current] && e.silence[current] < ElectionTicks {
			e.missing = false
			return
		}
		// Until it forgets its leader, raft gives no other a vote.
		must(v.raft.ForgetLeader())
	}
	if !e.missing {
		e.missing = true
		e.leaderless = 0
		e.campaignAt = v.turn()
		if current == 0 {
			e.campaignAt += ElectionTicks / 4 // an election is under way, or this voter has just stepped down
		}
	}
	if e.leaderless >= e.campaignAt {
		// The pauses grow, so that a slow network has time for an election. They differ, so that votes stop splitting.
		e.campaignAt = e.leaderless + min(2+e.leaderless/2, ElectionTicks) + v.turn()
		must(v.raft.Campaign())
	}
}

// turn is this voter's place among those that may succeed the leader.
func (v *Voter) turn() int {
	successors := slices.DeleteFunc(slices.Clone(v.state.membership.Members), func(m Member) bool {
		return !m.Votes || m.ID != v.self && (m.ID == v.election.leader || v.election.refused[m.ID])
	})
	return max(slices.IndexFunc(successors, func(m Member) bool { return m.ID == v.self }), 0)
}

func (v *Voter) inOffice() bool {
	status := v.raft.BasicStatus()
	return v.office != nil && status.RaftState == raft.StateLeader && status.GetTerm() == v.office.term && status.LeadTransferee == 0
}

// followRaft takes office or leaves it, as raft's state has changed.
func (v *Voter) followRaft() {
	status := v.raft.BasicStatus()
	if status.Lead != 0 {
		v.watchLeader()
	}
	if v.state.frozen() {
		// No more commits are needed, so any voter can hand out the last messages if the leader cannot.
		if !v.Serving() && (v.election.missing || status.RaftState == raft.StateLeader) {
			v.office = newOffice(0)
			v.serve()
		}
		return
	}
	if v.office != nil && !v.inOffice() {
		if v.office.serving {
			v.effects = append(v.effects, Deposed{})
		}
		v.office = nil
		v.proposals = nil
	}
	if v.office == nil && status.RaftState == raft.StateLeader && status.LeadTransferee == 0 {
		v.offices++
		v.office = newOffice(v.offices)
		v.office.term = status.GetTerm()
		v.proposals = command{kind: takeOffice, session: v.self, number: v.offices}.appendTo(nil)
	}
}

func (v *Voter) serve() {
	v.office.serving = true
	v.office.lastSession = v.state.lastSession
	var serving Serving
	for _, id := range v.state.ids() {
		inherited := v.state.inherit(id)
		if id == v.election.predecessor {
			inherited.Silent = v.election.silence[id]
		}
		serving.Sessions = append(serving.Sessions, inherited)
	}
	v.effects = append(v.effects, serving)
	for _, member := range v.state.membership.Members {
		if v.election.refused[member.ID] {
			v.Refused(member.ID)
		}
		// Followers do not speak to each other, so their silence until now says nothing.
		if member.ID != v.election.predecessor {
			v.election.silence[member.ID] = 0
		}
	}
}
