package worker

import "github.com/gradwire/gradwire/core/observe/trace"

func (a *access) beginSpan() {
	c := a.call
	a.span = c.Span.Key(a.key.name, string(c.verb))
	if c.verb == verbInit && c.store.Rank > 0 {
		a.span.Enter(trace.Wait) // it has nothing to send
	}
}

// codecSpan needs no lock.
func (c *channel) codecSpan(name string, index int) *trace.Span {
	return c.key.store.Node.Trace.Begin(trace.Codec, c.key.name, name).Chunk(c.part.First + index)
}
