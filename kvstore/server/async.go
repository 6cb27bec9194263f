package server

import (
	"cmp"
	"slices"

	"github.com/gradwire/gradwire/core/wire"
)

// pushAsync applies a chunk by itself. In an asynchronous group a client's pushes and closed count chunks.
func (c *client) pushAsync(frame *wire.Frame) (err error) {
	s, index := c.shard, int(frame.Chunk)
	if uint64(index) != c.pushes%uint64(s.part.Chunks) {
		return wire.Malformed("chunk %d of key %s was pushed out of turn", index, s.name)
	}
	if index == 0 {
		c.terms, err = s.readTerms(frame)
	}
	if err = cmp.Or(err, c.terms.checkEncoding(frame)); err != nil {
		return err
	}
	given, err := s.holdShare(frame)
	if err != nil {
		s.fail(err)
		return nil
	}
	u := s.newUpdate(index)
	if u.terms, u.sender, u.sequence = c.terms, c, c.pushes; given.encoded {
		u.shares = append(u.shares, given)
	} else {
		u.gradient = given.Buffer
	}
	c.pushes++
	c.applying.Push(false)
	u.submit()
	return nil
}

// applied keeps closed a count of chunks in order, though different chunks' updates may finish in any.
func (c *client) applied(sequence uint64) {
	*c.applying.At(int(sequence - c.closed)) = true
	for c.applying.Len() > 0 && *c.applying.At(0) {
		c.applying.Pop()
		c.closed++
	}
}

// lags reports whether a member has yet to apply what this client's oldest pull needs for its next chunk:
// all of its own earlier pushes, and all but Staleness as many from each other member that is still open.
func (c *client) lags(member int) bool {
	s, pushes := c.shard, int(c.pulls.At(0).bound.Turn)
	if member != c.member {
		if s.group.Staleness < 0 || slices.Contains(s.group.departed, member) || !s.group.roll.Present(member) {
			return false
		}
		pushes += c.head - s.clients[member].head - s.group.Staleness
	}
	return pushes > 0 && int(s.clients[member].closed) <= (pushes-1)*s.part.Chunks+c.lastNeeded()
}

func (c *client) freshEnough() bool {
	if c.shard.group.Staleness < 0 {
		return !c.lags(c.member)
	}
	for member := range c.shard.clients {
		if c.lags(member) {
			return false
		}
	}
	return true
}
