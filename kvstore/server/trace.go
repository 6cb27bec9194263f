package server

import (
	"github.com/gradwire/gradwire/core/trace"
	"github.com/gradwire/gradwire/kvstore/round"
)

// beginSpan is for work on a round or, if that is nil, on a push of sender's. It needs no lock.
func (s *shard) beginSpan(kind trace.Kind, name string, of *round.Open[sums], sender *client) *trace.Span {
	recorder := s.group.server.node.Trace
	switch {
	case recorder == nil:
		return nil
	case of == nil:
		return recorder.Begin(kind, s.name, name).From(s.group.Members[sender.member])
	}
	return recorder.Begin(kind, s.name, name).Round(of.Step, of.Turn)
}

func (u *update) beginSpan(name string) *trace.Span {
	return u.shard.beginSpan(trace.Updates, name, u.round, u.sender).Chunk(u.shard.part.First + u.index).Bytes(u.Bytes())
}
