package protocol

// Messages between the parts of one key and its coordinator, which make a push atomic. Part is a position in the layout.

// Session is one process's time as a member.
type Session struct{ Member, Incarnation int }

func (c *codec) session(session *Session) {
	number(c, &session.Member)
	number(c, &session.Incarnation)
}

// Received tells the coordinator how many of a session's pushes a part has whole. Ended says that no more will come.
type Received struct {
	Part    int
	Session Session
	Pushes  uint64
	Ended   bool
}

func (m *Received) code(c *codec) {
	number(c, &m.Part)
	c.session(&m.Session)
	number(c, &m.Pushes)
	c.flag(&m.Ended)
}

// Certified tells every part how many of a session's pushes all of them have. With Ended, the rest never count.
type Certified struct {
	Session Session
	Pushes  uint64
	Ended   bool
}

func (m *Certified) code(c *codec) {
	c.session(&m.Session)
	number(c, &m.Pushes)
	c.flag(&m.Ended)
}

// Ballot tells the coordinator whether a part can apply a round. The part then waits for the Outcome, unless it has Failed it.
type Ballot struct {
	Part    int
	Round   Round
	Refusal error
	Failed  bool
}

func (m *Ballot) code(c *codec) {
	number(c, &m.Part)
	c.round(&m.Round)
	c.failure(&m.Refusal)
	c.flag(&m.Failed)
}

// Outcome answers a Ballot. Refusal is that of the first part that had one.
type Outcome struct {
	Apply   bool
	Refusal error
}

func (m *Outcome) code(c *codec) {
	c.flag(&m.Apply)
	c.failure(&m.Refusal)
}
