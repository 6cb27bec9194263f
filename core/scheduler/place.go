package scheduler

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
