package collective

// Holds reports whether the service keeps anything for a group.
func (s *Service) Holds(group uint64) bool { return s.groups[group] != nil }

// Exchanged counts the group's calls that went by an exchange, by the way of this member's data. It needs the lock.
func (g *Group) Exchanged() [3]int { return g.exchanged }
