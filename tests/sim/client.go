package sim

import (
	"bytes"
	"encoding/json"
	"strconv"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/scheduler/quorum"
)

// client is a process's end of its session with a replicated scheduler, and its node.Channel.
type client struct {
	*session
	all *voters
	id  quorum.ID // 0 until the session has been opened
	// given has every message that any leader has had for it, of which it has received some.
	sent, given         [][]byte
	confirmed, received int
	membership          quorum.Membership // as it last heard

	// at is the voter that it is connected to, or nil. line counts its connections.
	at      *seat
	line    int
	up      *path
	silence int // in ticks

	retiring      bool
	waited        int // ticks since it began to retire
	closed, ended bool
}

func (c *client) isLive() bool { return !c.closed && !c.exited && !c.frozen }

func (c *client) address() string { return "process " + strconv.Itoa(c.pid) }

func (c *client) Send(message scheduler.Message) {
	if c.transcript != nil {
		c.log("%v tells the scheduler: %s", c, describeMessage(message))
	}
	body, err := json.Marshal(message)
	c.require(err == nil, "%v cannot encode a message: %v", c, err)
	c.post(body, message.Kind)
}

func (c *client) sendNote(note quorum.Note) {
	note.Address = c.address()
	c.post(note.Encode(), scheduler.Kind(note.Kind))
}

func (c *client) post(body []byte, kind scheduler.Kind) {
	c.sent = append(c.sent, body)
	if c.at != nil {
		c.transmit(len(c.sent)-1, kind)
	}
}

func (c *client) transmit(number int, kind scheduler.Kind) {
	to := c.at
	c.up.send(packet{kind: messageKind{control: kind}, arrive: func() { to.receive(c, number) }})
}

func (c *client) Close() {
	if c.closed {
		return
	}
	c.closed = true
	if line := c.line; c.at != nil {
		c.up.hangUp(c.crashed, func() { c.detach(line) })
	}
}

// attach resumes the session at a leader. Each end sends again what the other lacks.
func (c *client) attach(to *seat) {
	session := to.served[c.id]
	if c.closed || session == nil || session.given < c.received { // only a leader that has been superseded is behind
		return
	}
	c.at, c.silence = to, 0
	c.line++
	c.up = newPath(c.process, to.process)
	c.up.timedOut = func() {} // the ticks count a silence
	c.newNews(to.process).timedOut = c.up.timedOut
	for number := min(c.confirmed, session.proposed); number < len(c.sent); number++ {
		c.transmit(number, "")
	}
	for number := c.received; number < session.given; number++ {
		c.pass(number)
	}
}

func (c *client) detach(line int) {
	if c.line == line {
		c.at = nil
	}
}

// record requires every leader to have the same messages for the session.
func (c *client) record(number int, body []byte) {
	if number < len(c.given) {
		c.require(bytes.Equal(body, c.given[number]), "two leaders differ on message %d for %v: %s and %s", number, c, c.given[number], body)
		return
	}
	c.given = append(c.given, body)
	if _, isNote := quorum.ParseNote(body); !isNote {
		c.copies.observe(c.all.decode(body), c.process)
	}
}

// decode remembers its answers, since most messages go to every node.
func (v *voters) decode(body []byte) scheduler.Message {
	message, known := v.decoded[&body[0]]
	if !known {
		err := json.Unmarshal(body, &message)
		v.require(err == nil, "the scheduler's message is malformed: %v", err)
		v.decoded[&body[0]] = message
	}
	return message
}

// pass sends the client a message that its leader has for it.
func (c *client) pass(number int) {
	note, isNote := quorum.ParseNote(c.given[number])
	message := scheduler.Message{Kind: scheduler.Kind(note.Kind)}
	if !isNote {
		message = c.all.decode(c.given[number])
	}
	c.news.send(packet{kind: messageKind{control: message.Kind}, arrive: func() {
		if number != c.received || c.closed {
			return
		}
		c.received++
		if isNote {
			c.takeNote(note)
		} else {
			c.hear(message)
		}
	}})
}

func (c *client) takeNote(note quorum.Note) {
	switch note.Kind {
	case quorum.Recruit:
		c.all.newSeat(c.process, quorum.NewRecruit(c.id, c.all.segmentBytes))
		c.sendNote(quorum.Note{Kind: quorum.Offer})
	case quorum.Members:
		c.membership = note.Membership
	case quorum.Outcome:
		c.retiring = true
	default:
	}
}

func (c *client) tick() {
	// A node must outwait an election, and then its new leader's verdict on the old one.
	const patience = silentTicks + 3*quorum.ElectionTicks
	c.silence++
	if c.at != nil && !c.at.frozen && !c.at.exited && c.reaches(c.at.process) {
		c.silence = 0
	}
	if !c.ended && (c.at == nil || c.silence > quorum.ElectionTicks) {
		c.search()
	}
	if !c.ended && (c.silence > patience || c.id == 0 && c.all.over()) {
		c.end(func() { c.lose(errUnreachable) })
	}
	if c.retiring {
		c.waited++
		c.run(func() {
			if c.role == config.Scheduler && c.all.letsGo(c.process) {
				c.exit()
			}
		})
	}
}

// search asks each voter that it can reach.
func (c *client) search() {
	own := c.all.seatOf(c.process)
	for _, s := range c.all.seats {
		if s.frozen || !c.reaches(s.process) {
			continue
		}
		switch cause, ended := s.voter.Cause(c.id); {
		case s.exited && own != nil:
			own.step(func() { own.voter.Refused(c.all.clientOf(s.process).id) })
		case s.exited:
		case c.id != 0 && ended:
			c.drop(cause)
			return
		case !s.voter.Serving():
		case c.id != 0:
			c.attach(s)
		case c.silence%quorum.ElectionTicks == 0:
			s.open(c)
		}
	}
}

// drop is for a session that the scheduler has ended.
func (c *client) drop(cause string) {
	c.end(func() {
		failure := status.Errorf(status.PeerLost, "the job has dropped this process: %s", cause)
		if c.welcomed() {
			c.node.Stop(failure)
		} else {
			c.lose(failure)
		}
	})
}

func (c *client) end(tellNode func()) {
	if c.closed {
		return
	}
	c.ended = true
	if c.condemned || c.suspect {
		c.writeOff()
	}
	if c.role == config.Scheduler {
		c.exit()
	} else {
		c.run(tellNode)
	}
}
