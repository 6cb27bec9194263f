package worker

import "github.com/gradwire/gradwire/core/node"

// These methods implement node.Observable. A worker knows only which server it waits for: that server knows who is late.

func (c *call) Kind() string {
	if c.verb == verbAllReduce {
		return "" // it is the second half of a reduction
	}
	return string(c.verb)
}

func (c *call) Observe() ([]int, bool) {
	switch key, channel := c.stuck(); {
	case key.layout == nil && c.store.Rank > 0:
		return c.store.Members[:1], true
	case channel != nil:
		return []int{channel.peer.ID}, false
	}
	return c.store.servers(), false
}

func (r *reduction) Kind() string {
	if r.store.Elastic {
		return "allreduce"
	}
	return "" // its agreement is a collective, and counts as one
}

func (r *reduction) Observe() ([]int, bool) {
	if stage, ok := r.stage.Operation().(node.Observable); ok {
		return stage.Observe()
	}
	return nil, false
}

func (m *milestone) Kind() string {
	if m.name == "barrier" || m.name == "send_barrier" || m.name == "fetch_barrier" {
		return m.name
	}
	return ""
}

func (m *milestone) Observe() ([]int, bool) { return m.Awaited(), false }

func (*query) Kind() string { return "query" }

func (q *query) Observe() ([]int, bool) { return q.Awaited(), false }
