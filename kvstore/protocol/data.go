package protocol

import (
	"cmp"

	"github.com/gradwire/gradwire/core/reduce"
)

// Messages that push and pull. Each passes between a member and one shard.

// MaxOpenRounds is how far a worker's pushes of one key may run ahead of the slowest.
const MaxOpenRounds = 2

// Round is a worker's Turn-th push of a key, from 0, within its Step.
type Round struct {
	Step uint32
	Turn uint64
}

// Next is the round after r in the same step.
func (r Round) Next() Round { return Round{r.Step, r.Turn + 1} }

// Compare orders rounds by step, then turn.
func (r Round) Compare(other Round) int {
	if r.Step != other.Step {
		return cmp.Compare(r.Step, other.Step)
	}
	return cmp.Compare(r.Turn, other.Turn)
}

// Before reports whether r is the earlier.
func (r Round) Before(other Round) bool { return r.Compare(other) < 0 }

// Later returns the later of two rounds.
func Later(a, b Round) Round {
	if a.Before(b) {
		return b
	}
	return a
}

func (c *codec) round(round *Round) {
	number(c, &round.Step)
	number(c, &round.Turn)
}

// Ordered reports whether a round's pushes are summed in rank order. With two members the order makes no difference.
func (g *GroupSpec) Ordered(compressed bool) bool {
	return len(g.Members) > 2 && (g.Deterministic || compressed)
}

// Encoding says how a payload holds its values.
type Encoding uint8

// The encodings.
const (
	Plain      Encoding = iota // the key's own type
	Widened                    // its accumulator's type
	Compressed                 // by the codec of the push
)

// Rule says what is to be done with a push.
type Rule struct {
	// Optimizer and Codec are encoded settings, and empty for none.
	Optimizer, Codec []byte
	// Nonce is the codec's, and below 2^63.
	Nonce uint64
	Op    reduce.Op
	// Barriers counts those that the member had begun, and Changes how often it had changed the optimizer's class.
	Barriers, Changes uint64
}

func (c *codec) rule(rule *Rule) {
	c.bytes(&rule.Optimizer)
	c.bytes(&rule.Codec)
	number(c, &rule.Nonce)
	number(c, &rule.Op)
	number(c, &rule.Barriers)
	number(c, &rule.Changes)
}

// Push is one chunk of a contribution. The chunks come in order, and only the part's first has a Rule.
type Push struct {
	Round    Round
	Chunk    int
	Encoding Encoding
	Rule     Rule
	// ThenPull makes it also a Pull of the round's result, at Priority.
	ThenPull bool
	Priority int32
	Data     []byte
}

func (m *Push) code(c *codec) {
	c.round(&m.Round)
	number(c, &m.Chunk)
	number(c, &m.Encoding)
	c.rule(&m.Rule)
	c.flag(&m.ThenPull)
	c.signed(&m.Priority)
	c.data(&m.Data)
}

// PushRows has Count rows of a contribution, in PushFormat. Only the Last has a Rule.
type PushRows struct {
	Round    Round
	Count    int
	Encoding Encoding
	Rule     Rule
	Last     bool
	Data     []byte
}

func (m *PushRows) code(c *codec) {
	c.round(&m.Round)
	number(c, &m.Count)
	number(c, &m.Encoding)
	c.rule(&m.Rule)
	c.flag(&m.Last)
	c.data(&m.Data)
}

// Pull asks for the value that the rounds before Round leave. A Value comes back for each chunk.
type Pull struct {
	Round    Round
	Priority int32
}

func (m *Pull) code(c *codec) {
	c.round(&m.Round)
	c.signed(&m.Priority)
}

// PullRows has ids of a pull, as int64s. After the Last, Values come back with their rows.
type PullRows struct {
	Pull
	Last bool
	Data []byte
}

func (m *PullRows) code(c *codec) {
	m.Pull.code(c)
	c.flag(&m.Last)
	c.data(&m.Data)
}

// Credit lets a member push more. Within an epoch, its fields only grow.
type Credit struct {
	// Closed counts the member's pushes whose rounds have been applied, or have failed.
	Closed uint64
	// Released counts what the shard held for the member and holds no more: chunks, or pushes if they are held whole.
	Released uint64
	// Committed is the first round that a replicated shard may need pushed again.
	Committed Round
}

func (m *Credit) code(c *codec) {
	number(c, &m.Closed)
	number(c, &m.Released)
	c.round(&m.Committed)
}

// Value is the next piece of the answer to the member's oldest pull.
type Value struct {
	Credit Credit
	// Codec, unless it is empty, wrote Data.
	Codec []byte
	Data  []byte
}

func (m *Value) code(c *codec) {
	m.Credit.code(c)
	c.bytes(&m.Codec)
	c.data(&m.Data)
}

// Forfeit goes in place of a push that does not fit the key, and fails its round.
type Forfeit struct {
	Round    Round
	Barriers uint64
	Cause    error
}

func (m *Forfeit) code(c *codec) {
	c.round(&m.Round)
	number(c, &m.Barriers)
	c.cause(&m.Cause)
}

// Fault tells every member that a round changed nothing. It comes before every Value that it concerns.
type Fault struct {
	Forfeit
	// Refused is set if the round was summed and could not be applied. Then not every part reports it.
	Refused bool
}

func (m *Fault) code(c *codec) {
	m.Forfeit.code(c)
	c.flag(&m.Refused)
}

// Rejected fails the asynchronous push that begins when Credit.Released is at Released.
type Rejected struct {
	Released uint64
	Cause    error
}

func (m *Rejected) code(c *codec) {
	number(c, &m.Released)
	c.cause(&m.Cause)
}

// Stranded says that Credit.Closed will never exceed Closed.
type Stranded struct {
	Closed uint64
	Cause  error
}

func (m *Stranded) code(c *codec) {
	number(c, &m.Closed)
	c.cause(&m.Cause)
}

// Inquire asks whom the member is waiting for. The answer is Awaited.
type Inquire struct{}

func (*Inquire) code(*codec) {}

// Awaited lists node IDs.
type Awaited struct{ Nodes []int }

func (m *Awaited) code(c *codec) { c.nodes(&m.Nodes, (*codec).data) }

// SetClass names the class of optimizer that an asynchronous member now has.
type SetClass struct {
	Class   string
	Changes uint64
}

func (m *SetClass) code(c *codec) {
	c.text(&m.Class)
	number(c, &m.Changes)
}

// Discard drops the open rounds, up to those of Step. Every member gets a Discarded for each.
type Discard struct{ Step uint32 }

func (m *Discard) code(c *codec) { number(c, &m.Step) }

// Discarded says that a round changes nothing, and takes no more pushes.
type Discarded struct{ Round Round }

func (m *Discarded) code(c *codec) { c.round(&m.Round) }
