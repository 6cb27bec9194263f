package server

import (
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

func (s *shard) describeFeedback(to int, request wire.Header) {
	s.inTurn(int(request.Chunk), func(c *chunk) {
		told := protocol.Feedback{Codec: c.feedback.Codec, Rate: c.feedback.Rate}
		s.group.reply(to, request, told.Append(nil).Bool(c.feedback.Residual != nil), nil)
	})
}

func (s *shard) resetFeedback(first int, meta []byte) error {
	reader := wire.Read(meta)
	given := protocol.ReadFeedback(&reader)
	for index, end := first, first+reader.Int(len(s.chunks)-first); index < end; index++ {
		s.inTurn(index, func(c *chunk) {
			c.feedback.Drop()
			c.feedback.Codec, c.feedback.Rate = given.Codec, given.Rate
		})
	}
	return reader.Err()
}
