package protocol

// Records are the entries of a replicated partition's log: all that changes what a shard has committed.
// Create, Fill, Drop, Deposit and Resolution are records too.

// Origin is what an update came from: a round or, with Async, the session's push number Round.Turn.
type Origin struct {
	Round   Round
	Async   bool
	Session Session
	// Head is the pushes that a replacement is taken to have made before it joined.
	Head int
}

func (c *codec) origin(origin *Origin) {
	c.round(&origin.Round)
	c.flag(&origin.Async)
	c.session(&origin.Session)
	number(c, &origin.Head)
}

// Change is what the records that carry a gradient have in common. One with a Refusal changes no value.
type Change struct {
	Origin       Origin
	Rule         Rule
	Contributors int
	Refusal      error
	// Clipping is set if the gradient has been clipped.
	Clipping Clipping
}

func (c *codec) change(change *Change) {
	c.clipping(&change.Clipping)
	c.origin(&change.Origin)
	c.rule(&change.Rule)
	number(c, &change.Contributors)
	c.failure(&change.Refusal)
}

// Update changes one chunk, which counts from the part's first. The record's payload is its gradient.
type Update struct {
	Change
	Index int
}

func (m *Update) code(c *codec) {
	c.change(&m.Change)
	number(c, &m.Index)
}

// TransactionID is the same on every part of a key. Epochs count from 1, so the zero value names none.
type TransactionID struct {
	Epoch  uint32
	Number Round
}

func (c *codec) transactionID(id *TransactionID) {
	number(c, &id.Epoch)
	c.round(&id.Number)
}

// Transaction changes a whole part at once. The record's payload is a gradient for each chunk, or summed rows.
// One that has an ID is only prepared, and waits for its Decision.
type Transaction struct {
	Change
	ByRows bool
	ID     TransactionID
	// Server names the primary, should a full table refuse the rows.
	Server string
}

func (m *Transaction) code(c *codec) {
	c.change(&m.Change)
	c.flag(&m.ByRows)
	c.transactionID(&m.ID)
	c.text(&m.Server)
}

// Decision is the outcome of the vote on a prepared transaction.
type Decision struct {
	ID TransactionID
	Outcome
}

func (m *Decision) code(c *codec) {
	c.transactionID(&m.ID)
	m.Outcome.code(c)
}

// Failed closes a round that changed nothing. Cause is nil if a load discarded it.
type Failed struct {
	Round    Round
	Barriers uint64
	Cause    error
	Refused  bool
	// Skipped is set if no member pushed to the round. They all know that, and are not told.
	Skipped bool
}

func (m *Failed) code(c *codec) {
	c.round(&m.Round)
	number(c, &m.Barriers)
	c.failure(&m.Cause)
	c.flag(&m.Refused)
	c.flag(&m.Skipped)
}

// Write is a session's request that changes stored state. Its tickets only grow.
type Write struct {
	Session Session
	Ticket  uint64
	Request Message
}

func (m *Write) code(c *codec) {
	c.session(&m.Session)
	number(c, &m.Ticket)
	c.message(&m.Request)
}

// IsWrite reports whether a request for stored state changes it.
func IsWrite(request Message) bool {
	switch request.(type) {
	case *Reset, *Import, *SetResidual, *DropResiduals, *UndoResiduals, *ImportTable, *ImportEnd, *Initialize, *SetRows, *DeleteRows:
		return true
	case *HoldSnapshot, *ReleaseSnapshot, *Loaded:
		return true
	}
	return false
}

// Choice is the class of optimizer that an asynchronous shard holds pushes to, and whose it was.
type Choice struct {
	By Session
	SetClass
}

func (m *Choice) code(c *codec) {
	c.session(&m.By)
	m.SetClass.code(c)
}

// Ledger is what a shard commits beside its values, so that nothing that is sent again takes effect twice.
type Ledger struct {
	Filled int
	// Loading is as in Reset.
	Loading bool
	// Every round before Next has closed, and so have the first Sealed chunks of that one.
	Next   Round
	Sealed int
	// Failed has the latest rounds that changed nothing, since the news of one may be lost with its server.
	Failed []Failed
	// Marks are in the order of their members.
	Marks   []Mark
	Choice  Choice
	Decided Decision
	// Clipping is that of the last round that had any.
	Clipping Clipping
}

// Mark is how far a shard has got with the latest process of one member.
type Mark struct {
	Session Session
	// Chunks counts those of its asynchronous pushes, and Head is as in Origin.
	Chunks, Head int
	// Ticket is that of its last Write.
	Ticket uint64
	// The latest of its pushes that were refused, by their turns, and of its writes, by their tickets.
	Pushes, Writes []Refused
}

// Refused is a numbered push or write that changed nothing.
type Refused struct {
	Number uint64
	Cause  error
}

func (c *codec) refused(refused *Refused) {
	number(c, &refused.Number)
	c.cause(&refused.Cause)
}

func (c *codec) mark(mark *Mark) {
	c.session(&mark.Session)
	number(c, &mark.Chunks)
	number(c, &mark.Head)
	number(c, &mark.Ticket)
	list(c, &mark.Pushes, (*codec).refused)
	list(c, &mark.Writes, (*codec).refused)
}

func (m *Ledger) code(c *codec) {
	number(c, &m.Filled)
	c.flag(&m.Loading)
	c.round(&m.Next)
	number(c, &m.Sealed)
	list(c, &m.Failed, func(c *codec, failed *Failed) { failed.code(c) })
	list(c, &m.Marks, (*codec).mark)
	m.Choice.code(c)
	m.Decided.code(c)
	c.clipping(&m.Clipping)
}
