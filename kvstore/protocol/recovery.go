package protocol

// Messages that only a replicated group has. At each epoch a member sends every loop a Resume, waits until all have
// answered Replay, sends again what is not committed, and ends that with Replayed.

// StaticEpoch is that of every frame of a group with one copy.
const StaticEpoch = 1

// EpochOnWire shortens the epoch of a replicated group's map. It is never StaticEpoch or less.
func EpochOnWire(epoch uint32) uint16 { return uint16(StaticEpoch + 1 + (epoch-1)%(1<<16-2)) }

// Resume takes the place of Greet, and says where the member stands.
type Resume struct {
	Greet
	// Joined is false for a replacement that has yet to be admitted. Any other member counts from step From.
	Joined bool
	From   uint32
	// Step is the latest that it has begun.
	Step uint32
}

func (m *Resume) code(c *codec) {
	m.Greet.code(c)
	c.flag(&m.Joined)
	number(c, &m.From)
	number(c, &m.Step)
}

// Replay says that a loop has rebuilt its shards. They count a member's credit from zero again.
type Replay struct{}

func (*Replay) code(*codec) {}

// Replayed follows all that a member has sent again. It is also an EndStep.
type Replayed struct{ EndStep }

// Fence asks a loop for a Done. With Settle, that follows the commit of every round that the loop can close.
// A group with one copy takes it too, for the sake of Without.
type Fence struct {
	Settle bool
	// Without lists processes that have departed. The loop first waits until it has acted on that.
	Without []Session
}

func (m *Fence) code(c *codec) {
	c.flag(&m.Settle)
	c.inPayload(func(c *codec) { list(c, &m.Without, (*codec).session) })
}

// Leave has a loop commit the last EndStep of a member that is closing, which cannot resume to say it again.
type Leave struct{ EndStep }

// Confirm asks a shard for a Done, once what the member sent it before is committed or waits in a round.
type Confirm struct{}

func (*Confirm) code(*codec) {}

// Taken says that the member has all of its oldest answer. Until then it may have to ask again, so no later round closes.
type Taken struct{}

func (*Taken) code(*codec) {}

// DepositID names one push.
type DepositID struct {
	Session Session
	Round   Round
}

func (c *codec) depositID(id *DepositID) {
	c.session(&id.Session)
	c.round(&id.Round)
}

// Deposit has a shard commit a message of a push whose round is open, since its member is closing. It is also a record.
type Deposit struct {
	ID DepositID
	// Last is set for the push's last message to this part.
	Last    bool
	Message Message
}

func (m *Deposit) code(c *codec) {
	c.depositID(&m.ID)
	c.flag(&m.Last)
	c.message(&m.Message)
}

// A part that begins an epoch with a prepared transaction or a deposit sends its key's coordinator a Doubt.
// The coordinator sends every part a Poll, and makes one Resolution of their Standings.

// Doubt comes from the part in Partition.
type Doubt struct{ Partition int }

func (m *Doubt) code(c *codec) { number(c, &m.Partition) }

// Poll comes from the coordinator, which is in Partition.
type Poll struct{ Partition int }

func (m *Poll) code(c *codec) { number(c, &m.Partition) }

// Standing is what a part has committed: its last decision, the first round that is still open, and the whole deposits
// of members that have not resumed.
type Standing struct {
	Decided  Decision
	Next     Round
	Deposits []DepositID
}

func (m *Standing) code(c *codec) {
	m.Decided.code(c)
	c.round(&m.Next)
	c.inPayload(func(c *codec) { list(c, &m.Deposits, (*codec).depositID) })
}

// Resolution lists the decisions that some part has committed, and the deposits that count. A part drops the rest.
// It is also a record.
type Resolution struct {
	Decisions []Decision
	Deposits  []DepositID
}

func (m *Resolution) code(c *codec) {
	c.inPayload(func(c *codec) {
		list(c, &m.Decisions, func(c *codec, decision *Decision) { decision.code(c) })
		list(c, &m.Deposits, (*codec).depositID)
	})
}
