package scheduler

import "slices"

// Place is where a session's process stands in the job.
type Place struct {
	Node    int
	Server  bool
	Contact Contact
}

// Place reports whether a session is that of a node which is active, or has finished and still serves.
func (s *Scheduler) Place(session Session) (Place, bool) {
	node, joined := s.nodeOf[session]
	if !joined || !s.Live(node) {
		return Place{}, false
	}
	return Place{Node: node, Server: node >= s.roster.Workers, Contact: s.roster.Contacts[node]}, true
}

// HoldsEveryServer reports whether the job keeps its keys on dedicated servers, all of which were started on this host.
func (s *Scheduler) HoldsEveryServer(hostID string) bool {
	return s.Formed() && s.roster.Servers > 0 &&
		!slices.ContainsFunc(s.roster.Contacts[s.roster.Workers:], func(server Contact) bool { return server.HostID != hostID })
}
