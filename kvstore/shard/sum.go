package shard

import (
	"bytes"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/shard/rounds"
)

type round = rounds.Open[sum]

// sum is a round's data. A pushed chunk is added to it at once where that is allowed, so that waiting for other
// members costs no memory. A push is held instead while it is undecided, or while it waits for lower ranks.
type sum struct {
	chunks []*buffer.Buffer // of the accumulator's type
	held   []*push          // by member, or nil

	// rule is that of the first push to arrive, which came from ruleOf. Every other push must have the same.
	// Only the nonce may differ, and is that of the lowest rank, nonceOf.
	rule    rule
	hasRule bool
	ruleOf  int
	nonceOf int
	byRows  bool
	begun   int64
	span    *trace.Span
	// clipping is set once the gradient has been clipped.
	clipping protocol.Clipping

	// pushers are owed credit once the round has closed, and has no unapplied update.
	pushers   []*member
	unapplied int
	closed    bool
}

func (s *sum) hold(p *push, members int) {
	if s.held == nil {
		s.held = make([]*push, members)
	}
	s.held[p.from.position] = p
}

func (s *sum) heldFrom(member int) *push {
	if s.held == nil {
		return nil
	}
	return s.held[member]
}

// counted lists the held pushes that count, in rank order. It returns false while any is undecided.
func (s *sum) counted() (pushes []*push, decided bool) {
	for _, p := range s.held {
		switch {
		case p == nil || p.fate == dropped:
		case p.fate == undecided:
			return nil, false
		default:
			pushes = append(pushes, p)
		}
	}
	return pushes, true
}

// applied ends one update. Credit waits for them all, so that a slow updater slows its workers.
func (s *sum) applied() {
	s.unapplied--
	if s.closed && s.unapplied == 0 {
		for _, pusher := range s.pushers {
			pusher.credit.Closed++
		}
	}
}

func (s *sum) take(chunk int) *buffer.Buffer {
	taken := s.chunks[chunk]
	s.chunks[chunk] = nil
	return taken
}

func (s *sum) release() {
	for _, chunk := range s.chunks {
		chunk.Release()
	}
	for _, p := range s.held {
		p.release()
	}
	s.chunks, s.held = nil, nil
}

type settings interface {
	comparable
	Encoded() []byte
	String() string
}

func alike[T settings](a, b T) bool {
	var none T
	return a == b || a != none && b != none && bytes.Equal(a.Encoded(), b.Encoded())
}

func with[T settings](given T, lacking string) string {
	var none T
	if given == none {
		return "with " + lacking
	}
	return "with " + given.String()
}

// disagreement compares a push with the round's first. It returns what each did and the remedy, or nothing if they agree.
func (s *sum) disagreement(given *rule, byRows bool) (first, others, remedy string) {
	switch {
	case byRows != s.byRows:
		what := map[bool]string{true: "rows", false: "a whole value"}
		return what[s.byRows], what[byRows], "use push on every worker, or row_sparse_push on every worker"
	case !alike(given.optimizer, s.rule.optimizer):
		return with(s.rule.optimizer, "no optimizer"), with(given.optimizer, "no optimizer"),
			"make the same set_optimizer and set_learning_rate calls on every worker"
	case !alike(given.codec, s.rule.codec):
		return with(s.rule.codec, "no compression"), with(given.codec, "no compression"),
			"make the same set_gradient_compression calls on every worker"
	}
	return "", "", ""
}
