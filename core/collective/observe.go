package collective

// Kind implements core.Observable.
func (o *operation) Kind() string { return kinds[o.call.Kind].name }

// Observe implements core.Observable.
func (o *operation) Observe() ([]int, bool) {
	awaited := o.Awaited()
	return awaited, o.transfer == nil && len(awaited) > 0
}

// Kind implements core.Observable.
func (m *Message) Kind() string { return kinds[m.call.Kind].name }

// Observe implements core.Observable.
func (m *Message) Observe() ([]int, bool) { return m.Awaited(), m.parcels == nil }
