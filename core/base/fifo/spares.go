package fifo

// Spares keeps a bounded number of objects for reuse. The zero value is empty and ready.
type Spares[T any] struct{ items []*T }

// Take returns the latest that was given, or else a new one.
func (s *Spares[T]) Take() (item *T) {
	if last := len(s.items) - 1; last >= 0 {
		item, s.items = s.items[last], s.items[:last]
		return item
	}
	return new(T)
}

// Give takes an object that nothing refers to any more, unless most are kept already.
func (s *Spares[T]) Give(item *T, most int) {
	if len(s.items) < most {
		s.items = append(s.items, item)
	}
}
