package worker

import "testing"

func set(t *testing.T, limit *int, value int) {
	usual := *limit
	*limit = value
	t.Cleanup(func() { *limit = usual })
}

// SetServerShare must come before the test starts a job.
func SetServerShare(t *testing.T, bytes int) { set(t, &ServerShareBytes, bytes) }

// SetHiddenKeyRoom must come before the test starts a job.
func SetHiddenKeyRoom(t *testing.T, keys int) { set(t, &hiddenKeyRoom, keys) }

// ForgetOldestHiddenKey does what one member may do before the others, which find that key still in use.
func (s *Store) ForgetOldestHiddenKey() {
	s.Node.Loop.Do(func() { s.hidden.forget(s.hidden.byRecency.Back().Value.(*entry)) })
}

// TrimHiddenKeys forgets what the start of another all-reduce would. It reports whether none is left.
func (s *Store) TrimHiddenKeys() (none bool) {
	s.Node.Loop.Do(func() {
		if latest := s.hidden.byRecency.Front(); latest != nil {
			s.hidden.use(latest.Value.(*entry))
		}
		none = s.hidden.byRecency.Len() == 0
	})
	return none
}
