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
