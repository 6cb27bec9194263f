package quorum

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/scheduler"
)

const (
	// maxEndedSessions bounds the ended sessions whose cause is remembered, and maxCauseBytes each cause.
	maxEndedSessions, maxCauseBytes = 4096, 1 << 10
	// maxStandbys bounds the schedulers of a job that are processes of their own.
	maxStandbys = 8
)

// session is what every voter knows of one.
type session struct {
	received uint64
	partial  []byte // of the next message
	// The outbox holds pointers, so that a snapshot has one copy of a message that went to many.
	acknowledged uint64
	outbox       []*[]byte

	standby, recruited, retiring bool
	host                         string // of a standby
	address                      string // that it has offered
}

// state is what the log replicates. Equal commands give equal states and equal effects.
type state struct {
	logic       *scheduler.Scheduler
	sessions    map[ID]*session
	lastSession ID
	causes      map[ID]string // of the sessions in ended
	ended       []ID          // oldest first
	membership  Membership

	// The scheduler's messages are held from when the job first needs voters until it has them. So whoever has a
	// replicated store can rely on a replicated scheduler.
	held     []scheduler.Delivery
	released bool
	over     bool // the job has ended, and all have been told

	effects []Effect // empty between commands
}

// retirement is an effect that only the leader's choice of voters needs.
type retirement struct{}

func newState(logic *scheduler.Scheduler) *state {
	return &state{logic: logic, sessions: map[ID]*session{}, causes: map[ID]string{}}
}

func (s *state) ids() []ID { return slices.Sorted(maps.Keys(s.sessions)) }

func (s *state) replicated() bool { return s.membership.Version > 0 }

// frozen reports whether the state changes no more. Every voter that gets so far has the same last messages to give.
func (s *state) frozen() bool { return s.over && s.replicated() }

func (s *state) apply(c command) {
	if s.frozen() {
		return
	}
	switch c.kind {
	case openSession:
		s.open(c.session)
	case flush:
		s.logic.Flush()
	case release:
		s.released = true
	case takeOffice:
		// The sessions will send again, from its beginning, any message that the last leader had in hand.
		for _, each := range s.sessions {
			each.partial = nil
		}
	default:
		if of := s.sessions[c.session]; of != nil {
			s.applyTo(of, c)
		}
	}
	s.deliver()
}

func (s *state) applyTo(of *session, c command) {
	switch {
	case c.kind == endSession:
		s.end(c.session, string(c.body))
	case c.kind == acknowledge && c.number > of.acknowledged:
		count := min(c.number-of.acknowledged, uint64(len(of.outbox)))
		of.outbox = append([]*[]byte(nil), of.outbox[count:]...)
		of.acknowledged += count
	case c.kind == recruit && !of.recruited:
		of.recruited = true
		s.post([]ID{c.session}, "", Note{Kind: Recruit}.Encode())
	case c.kind == receivePart && c.number == of.received:
		of.partial = append(of.partial, c.body...)
	case c.kind == receive && c.number == of.received:
		body := c.body
		if of.partial != nil {
			body = append(of.partial, body...) //nolint:gocritic // partial is dropped
			of.partial = nil
		}
		of.received++
		s.effects = append(s.effects, Confirmed{c.session, of.received})
		s.receive(c.session, body)
	}
}

func (s *state) open(id ID) {
	s.lastSession = id
	s.sessions[id] = &session{}
	s.effects = append(s.effects, Opened{id})
	if s.replicated() {
		s.announce([]ID{id})
	}
}

func (s *state) receive(from ID, body []byte) {
	if note, ok := ParseNote(body); ok {
		s.takeNote(from, note)
		return
	}
	var message scheduler.Message
	if err := json.Unmarshal(body, &message); err != nil {
		s.end(from, fmt.Sprintf("it sent a malformed control message: %v", err))
		return
	}
	s.logic.Receive(from, message)
}

func (s *state) takeNote(from ID, note Note) {
	switch sender := s.sessions[from]; note.Kind {
	case Standby:
		if s.standbys() == maxStandbys {
			s.end(from, fmt.Sprintf("the job has %d schedulers already", maxStandbys))
			return
		}
		sender.standby = true
		sender.host = note.Host
		sender.address = note.Address
	case Offer:
		sender.address = note.Address
	case Retire:
		sender.retiring = true
		s.effects = append(s.effects, retirement{})
	}
}

func (s *state) standbys() (count int) {
	for _, each := range s.sessions {
		if each.standby {
			count++
		}
	}
	return count
}

func (s *state) end(id ID, cause string) {
	// The session hears of its own loss first, so that a node that was only frozen can read on waking why it was dropped.
	s.logic.Disconnected(id, cause)
	s.deliver()
	delete(s.sessions, id)
	if len(s.ended) == maxEndedSessions {
		delete(s.causes, s.ended[0])
		s.ended = s.ended[1:]
	}
	s.ended = append(s.ended, id)
	s.causes[id] = cause[:min(len(cause), maxCauseBytes)]
	s.effects = append(s.effects, Ended{id, cause})
}

// deliver posts what the scheduler has to say, unless that is held.
func (s *state) deliver() {
	s.held = append(s.held, s.logic.Drain()...)
	ended, failure := s.logic.Outcome()
	if s.logic.Replicated() && !s.released && !ended {
		return
	}
	for _, delivery := range s.held {
		body, _ := json.Marshal(delivery.Message) // plain data
		s.post(delivery.To, delivery.Message.Kind, body)
	}
	s.held = nil
	if ended && !s.over {
		s.over = true
		if s.replicated() { // to all, since a standby may have yet to say what it is
			s.post(s.ids(), "", Note{Kind: Outcome, Failure: status.From(failure)}.Encode())
		}
	}
}

func (s *state) post(to []ID, kind scheduler.Kind, body []byte) {
	output := Output{To: make([]ID, 0, len(to)), Kind: kind, Body: body}
	for _, id := range to {
		if receiver := s.sessions[id]; receiver != nil {
			receiver.outbox = append(receiver.outbox, &body)
			output.To = append(output.To, id)
		}
	}
	s.effects = append(s.effects, output)
}

func (s *state) announce(to []ID) {
	s.post(to, "", Note{Kind: Members, Membership: s.membership}.Encode())
}

// reconfigure sets or removes one member.
func (s *state) reconfigure(changed Member, stays bool) {
	members := slices.DeleteFunc(slices.Clone(s.membership.Members), func(m Member) bool { return m.ID == changed.ID })
	if stays {
		members = append(members, changed)
		slices.SortFunc(members, func(a, b Member) int { return cmp.Compare(a.ID, b.ID) })
	}
	s.membership = Membership{Version: s.membership.Version + 1, Members: members}
	s.effects = append(s.effects, Reconfigured{s.membership})
	if !s.over {
		s.announce(s.ids())
	}
}

func (s *state) inherit(id ID) Inherited {
	from := s.sessions[id]
	inherited := Inherited{ID: id, Received: from.received, Acknowledged: from.acknowledged}
	for _, body := range from.outbox {
		inherited.Outbox = append(inherited.Outbox, *body)
	}
	if place, live := s.logic.Place(id); live {
		inherited.Port = place.Contact.TCP
	} else if from.standby {
		inherited.Port = from.address
	}
	return inherited
}
