package node

import "github.com/gradwire/gradwire/core/scheduler"

// MapWatcher is a Service, or an Attachment, that follows the maps of replicated groups.
type MapWatcher interface {
	// Remapped says that Site.Map has a new answer for the group. It runs under the loop's lock, once for each map,
	// and after the departures that led to that map.
	Remapped(group uint64)
}

// Map is a replicated group's latest. It is nil for a group of one copy, and until the first has come.
func (s *Site) Map(group uint64) *scheduler.Map { return s.maps[group] }

// ReportFilled tells the scheduler that a learner has all that is committed, and that nothing more commits without
// it. A later map lists it as a backup. A report that is stale or repeated does no harm.
func (s *Site) ReportFilled(group uint64, partition int, learner scheduler.Learner) {
	s.Node.channel.Send(scheduler.Message{Kind: scheduler.Filled, Group: group, Partition: partition, Node: learner.Node, Step: learner.Since})
}

// Replicated reports whether the customer's group has a map. It does not change once Opened has succeeded.
func (c *Customer) Replicated() bool { return c.replicated }

// Drain has a dedicated server hand its copies over and leave the job. Done then completes. It takes the lock itself.
func (n *Node) Drain() {
	n.Loop.Do(func() { n.whenJoined(func() { n.channel.Send(scheduler.Message{Kind: scheduler.Drain}) }) })
}
