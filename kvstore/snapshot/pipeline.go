package snapshot

import (
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// Call is a Request for a part of any key.
type Call struct {
	Key *protocol.Layout
	Request
}

// Starter carries requests without waiting for them. No barrier of the store waits for them either.
type Starter interface {
	// Start copies at least one call. take, unless it is nil, gets each reply with its call's position, until wait has returned.
	Start(calls []Call, take func(call int, reply protocol.Message) error) (wait func() error, err error)
	// NodeOf says which server has a part just now.
	NodeOf(key *protocol.Layout, part int) int
}

// Pipeline is Servers for requests that have nothing to answer. It waits only to keep a batch in flight at most,
// so that many small keys do not cost a round trip each. A failure shows in a later call, or in Flush.
type Pipeline struct {
	Servers Starter

	flying fifo.Queue[flight]
	bytes  int
}

type flight struct {
	wait  func() error
	bytes int
}

// Ask implements Servers.
func (p *Pipeline) Ask(key *protocol.Layout, requests []Request, _ func(int, protocol.Message) error) error {
	return p.Tell(key, requests)
}

// Tell implements Servers.
func (p *Pipeline) Tell(key *protocol.Layout, requests []Request) (err error) {
	const requestBytes = batchBytes / partsAtOnce
	calls, next := make([]Call, len(requests)), flight{bytes: len(requests) * requestBytes}
	for i, request := range requests {
		calls[i] = Call{key, request}
		_, data := protocol.Marshal(request.Message)
		next.bytes += len(data)
	}
	// Making room for many at once spares a wake-up for each.
	if p.bytes+next.bytes > batchBytes {
		err = p.drain(min(batchBytes/2, batchBytes-next.bytes))
	}
	if err != nil || len(calls) == 0 {
		return err
	}
	if next.wait, err = p.Servers.Start(calls, nil); err == nil {
		p.flying.Push(next)
		p.bytes += next.bytes
	}
	return err
}

// Flush returns once every request has been answered.
func (p *Pipeline) Flush() error { return p.drain(0) }

func (p *Pipeline) drain(bytes int) (err error) {
	for err == nil && p.flying.Len() > 0 && p.bytes > bytes {
		oldest := p.flying.Pop()
		p.bytes -= oldest.bytes
		err = oldest.wait()
	}
	return err
}
