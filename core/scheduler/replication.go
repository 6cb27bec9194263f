package scheduler

import (
	"cmp"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
)

const (
	// ElasticReplicas is the default of an elastic group that has the places.
	ElasticReplicas = 2
	// MinServingMembers is how many workers an elastic group needs if it has no dedicated servers: a majority must
	// outlive any one of them.
	MinServingMembers = 3
)

// Copies is how many of each partition a group has, unless a server has a program. Then it has one.
func (s Size) Copies(spec *GroupSpec) int {
	switch {
	case !spec.Keyed:
		return 1
	case s.Replicas > 0:
		return s.Replicas
	case spec.Elastic && s.Servers != 1:
		return ElasticReplicas
	}
	return 1
}

// Live reports whether a node of a formed job is running.
func (s *Scheduler) Live(node int) bool {
	return node >= 0 && node < len(s.nodes) && s.nodes[node].state <= finished
}

// sites are the nodes that should hold the group's copies: the dedicated servers, and its members if the job formed with none.
func (s *Scheduler) sites(g *group) (sites []site) {
	add := func(node int) {
		if contact := &s.roster.Contacts[node]; s.Live(node) && !s.nodes[node].draining {
			sites = append(sites, site{node, contact.Loops, cmp.Or(s.cores[node].Machine, contact.HostID), contact.HostID})
		}
	}
	for _, member := range g.Servers {
		// A replacement may yet be refused the group.
		if member < s.roster.Workers && (!s.isReplacement(member) || g.Elastic && g.states[member] != expected) {
			add(member)
		}
	}
	for server := s.roster.Workers; server < len(s.nodes); server++ {
		add(server)
	}
	return sites
}

// place gives a group that has just been made its first map, if it is to have one.
func (s *Scheduler) place(id uint64) {
	g := s.groups[id]
	copies := s.roster.Copies(&g.GroupSpec)
	// A job that has failed by losing a server must not seem to recover.
	if copies == 1 || s.programmed || s.stateLost && !s.Replicated() {
		for _, server := range g.Servers {
			g.serving[server] = true
			if loss := s.nodes[server].loss; loss != nil && server >= s.roster.Workers && g.Keyed {
				s.loseState(loss)
			}
		}
		return
	}
	s.replicated = true
	g.replicated = true
	sites := s.sites(g)
	if len(sites) == 0 {
		s.failGroup(id, status.Errorf(status.PeerLost, "%s has nowhere to keep its keys, since every server has left the job; "+
			"add one with `gradwire server --join`", g.Label))
		return
	}
	g.placement = newPlacement(g.Label, copies, sites)
	s.publish(id, nil)
}

// remap brings a group's map up to date with its sites, its losses and the reports of fills.
func (s *Scheduler) remap(id uint64) {
	g := s.groups[id]
	p := g.placement
	if p == nil {
		return
	}
	sites, bereft := s.sites(g), false
	for node, serves := range g.serving {
		bereft = bereft || serves && !s.Live(node)
	}
	if !bereft && len(p.fills) == 0 && slices.Equal(sites, p.sites) {
		return
	}
	earlier := p.current
	next, orphan := p.advance(sites, s.Live)
	switch {
	case orphan >= 0:
		s.failGroup(id, s.orphaned(g, orphan))
	case !slices.EqualFunc(next.Partitions, earlier.Partitions, Partition.equal):
		if next.Epoch != earlier.Epoch {
			next.Members = slices.DeleteFunc(slices.Clone(g.Members), func(member int) bool {
				return g.states[member] != present || s.nodes[member].state != active
			})
		}
		p.current = next
		s.publish(id, earlier)
	}
}

// unlist keeps a replacement from being taken for the member that had its rank when the epoch began.
func (s *Scheduler) unlist(id uint64, node int) {
	if p := s.groups[id].placement; p != nil && slices.Contains(p.current.Members, node) {
		earlier := p.current
		p.current = new(*earlier)
		p.current.Version++
		p.current.Members = slices.DeleteFunc(slices.Clone(earlier.Members), func(member int) bool { return member == node })
		s.publish(id, earlier)
	}
}

func (s *Scheduler) publish(id uint64, earlier *Map) {
	g := s.groups[id]
	clear(g.serving)
	for _, node := range g.placement.current.Servers() {
		g.serving[node] = true
	}
	s.tell(g, Message{Kind: Remapped, Group: id, Map: g.placement.current.updateFrom(earlier)})
}

// replayMaps gives a newcomer the maps that it will hear the changes of.
func (s *Scheduler) replayMaps(to int) {
	for _, id := range s.groupIDs() {
		if g := s.groups[id]; g.placement != nil && (to >= s.roster.Workers || slices.Contains(g.Members, to)) {
			s.send(Message{Kind: Remapped, Group: id, Map: g.placement.current.updateFrom(nil)}, to)
		}
	}
}

// filled holds a report as news, so that one map shows many.
func (s *Scheduler) filled(primary int, report Message) {
	g := s.groups[report.Group]
	if g == nil || g.placement == nil || report.Partition < 0 || report.Partition >= len(g.placement.planned) {
		return
	}
	g.placement.fills = append(g.placement.fills, fill{report.Partition, primary, report.Node, report.Step})
	s.news.filled = true
}

func (s *Scheduler) orphaned(g *group, partition int) error {
	// Maps follow each loss, so the primary is the copy that was lost last.
	last := g.placement.current.Partitions[partition].Primary.Node
	cause := s.roster.Describe(last) + " has left the job"
	if loss := s.nodes[last].loss; loss != nil {
		cause = loss.Message
	}
	return status.Errorf(status.PeerLost, "%s has lost every copy of its partition %d, the last when %s; resume from a checkpoint, "+
		"and keep more copies (GRADWIRE_REPLICAS) or replace lost servers sooner", g.Label, partition, cause)
}

// failGroup fails every member, whenever it opens the group. Nobody need keep its copies any more.
func (s *Scheduler) failGroup(id uint64, failure error) {
	g := s.groups[id]
	g.placement = nil
	clear(g.serving)
	if !s.stateLost {
		s.failure = nil // the loss of a worker, which the job might have outlived
	}
	s.loseState(failure)
	s.dispute(id, failure)
}

// loseState fails the job, however its workers end.
func (s *Scheduler) loseState(failure error) {
	s.stateLost = true
	s.failure = cmp.Or(s.failure, failure)
}

// dispensable reports whether every group would go on if the node were lost now.
func (s *Scheduler) dispensable(node int) bool {
	for _, g := range s.groups {
		if !g.Elastic && slices.Contains(g.Members, node) && s.remains(g, node) {
			return false
		}
	}
	return !s.servesUnreplicated(node) && !s.holdsLastCopy(node)
}

// holdsLastCopy reports whether the node leads a partition of a replicated group that has no backup.
func (s *Scheduler) holdsLastCopy(node int) bool {
	alone := func(p Partition) bool { return p.Primary.Node == node && len(p.Backups) == 0 }
	for _, g := range s.groups {
		if g.placement != nil && slices.ContainsFunc(g.placement.current.Partitions, alone) {
			return true
		}
	}
	return false
}

func (s *Scheduler) servesUnreplicated(node int) bool {
	for _, g := range s.groups {
		if g.serving[node] && g.placement == nil && g.Keyed {
			return true
		}
	}
	return false
}
