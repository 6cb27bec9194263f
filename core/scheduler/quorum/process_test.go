package quorum

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/gradwire/gradwire/core/base/ids"
	"github.com/gradwire/gradwire/core/scheduler"
)

// job is a run's layout.
type job struct {
	size                        scheduler.Size
	hosts                       int
	dedicated                   bool
	segmentBytes                int
	started, finishing, stopped bool
}

const standbyNode = -1

// process stands for one with a session, and for the shell around its voter if it has one.
type process struct {
	*world
	node, host int
	side       bool
	dead       bool
	// suspect is set if it was frozen or cut off, and so may be dropped.
	suspect, everFrozen bool
	frozenUntil         int

	// Its own session.
	id                     ID
	outbox                 [][]byte
	acknowledged, received uint64
	members                Membership
	silent                 int // ticks

	// Its program asks numbered questions, and passes barriers.
	joined, retiring, released bool
	asked, answered, barriers  int

	voter   *Voter
	served  map[ID]*served
	opening map[ID]*process
}

// served is the leader's end of a session.
type served struct {
	next, confirmed, acknowledged uint64
	outbox                        [][]byte
	silent                        int
}

func (p *process) String() string { return fmt.Sprintf("node %d (session %d)", p.node, p.id) }

func (w *world) start(node int) *process {
	p := &process{world: w, node: node, host: (node + w.job.hosts) % w.job.hosts, served: map[ID]*served{}, opening: map[ID]*process{}}
	if node == standbyNode {
		p.host = 0
	}
	w.processes = append(w.processes, p)
	w.after(w.IntN(tick), p.tick)
	return p
}

func (p *process) run(work func()) {
	switch {
	case p.dead:
	case p.now < p.frozenUntil:
		p.after(p.frozenUntil-p.now+p.IntN(tick), func() { p.run(work) })
	default:
		work()
		p.perform()
	}
}

func (p *process) tick() {
	p.run(func() {
		p.after(tick, p.tick)
		p.tickSession()
		if p.voter != nil && !p.dead {
			p.tickVoter()
		}
	})
}

// exit also stands for a kill. The voters that it can reach find its port closed.
func (p *process) exit() {
	p.dead = true
	for _, other := range p.living() {
		if other.voter != nil {
			p.send(p, other, func() { other.voter.Refused(p.id) })
		}
	}
}

func (p *process) tickSession() {
	p.silent++
	switch {
	case p.silent*tick > peerTimeout+electionTime && p.id != 0:
		p.require(p.suspect || p.job.stopped || p.released, "%v finds no leader", p)
		p.tally["a minority stops"]++
		p.exit()
	case p.id == 0 && p.silent%4 == 1:
		for _, other := range p.living() {
			if other.voter != nil {
				p.send(p, other, func() { other.open(p) })
			}
		}
	case p.id != 0:
		p.program()
		if len(p.outbox) > 0 || p.silent%2 == 0 {
			p.report()
		}
	}
}

func (p *process) open(by *process) {
	if id := p.voter.Open(); id != 0 {
		p.opening[id] = by
	}
}

func (p *process) opened(id ID) {
	if p.id != 0 {
		return
	}
	p.id = id
	p.silent = 0
	p.bySession[id] = p
	host := strconv.Itoa(p.host)
	if p.node == standbyNode {
		p.sit()
		p.outbox = append(p.outbox, Note{Kind: Standby, Host: host, Address: p.address()}.Encode())
		p.joined = true
		return
	}
	application := scheduler.Application{Rank: p.node, Size: p.job.size, Contact: scheduler.Contact{HostID: host, TCP: "port"}}
	if application.Server = p.node >= p.job.size.Workers; application.Server {
		application.Rank -= p.job.size.Workers
	}
	p.say(scheduler.Message{Kind: scheduler.Join, Application: &application})
}

func (p *process) address() string { return fmt.Sprint("voter ", p.id) }

func (p *process) sit() {
	if p.voter == nil {
		p.voter = NewRecruit(p.id, p.job.segmentBytes)
	}
}

func (p *process) say(message scheduler.Message) {
	body, _ := json.Marshal(message)
	p.outbox = append(p.outbox, body)
}

func (p *process) isWorker() bool { return p.node >= 0 && p.node < p.job.size.Workers }

func (p *process) program() {
	_, member := p.members.Find(p.id)
	switch {
	case p.retiring && (!member || p.voter.Indispensable() || p.voter.state.over):
		// The leader of a job that has ended stays until the others have their last messages.
		if !p.voter.Serving() || !p.voter.state.over || len(p.served) == 0 || p.silent*tick > peerTimeout/2 {
			p.exit()
		}
	case !p.joined || !p.isWorker() || p.retiring || p.barriers < 0:
	case p.job.finishing && p.answered == p.asked:
		p.barriers = -1
		p.say(scheduler.Message{Kind: scheduler.Leave, Group: 1})
		p.say(scheduler.Message{Kind: scheduler.Finish})
	case !p.job.finishing && p.asked < p.answered+3 && p.IntN(6) == 0:
		question := scheduler.Message{Kind: scheduler.Inquire, Group: 1, Text: strconv.Itoa(p.asked)}
		if p.IntN(1000) == 0 {
			question.Share = []byte(strings.Repeat("long", partBytes/2))
			p.tally["a message goes in parts"]++
		}
		p.asked++
		p.say(question)
	}
}

func (p *process) retire() {
	p.sit()
	p.retiring = true
	p.outbox = append(p.outbox, Note{Kind: Retire}.Encode())
}

// report sends every voter all that is not acknowledged, as a connection that resumes does.
func (p *process) report() {
	first, outbox, received := p.acknowledged, p.outbox, p.received
	for _, other := range p.processes {
		_, member := p.members.Find(other.id)
		if !other.dead && other.voter != nil && (other.voter.Serving() || member && p.silent%8 == 6) {
			p.send(p, other, func() { other.takeReport(p, first, outbox, received) })
		}
	}
}

func (p *process) takeReport(from *process, first uint64, outbox [][]byte, received uint64) {
	session := p.served[from.id]
	if session == nil {
		if cause, ended := p.voter.Cause(from.id); ended {
			p.send(p, from, func() { from.dropped(cause) })
		}
		return
	}
	if p.voter.state.over && from.released {
		delete(p.served, from.id)
		return
	}
	session.silent = 0
	for ; session.next >= first && session.next-first < uint64(len(outbox)); session.next++ {
		p.voter.Receive(from.id, session.next, outbox[session.next-first])
	}
	for ; session.acknowledged < received && len(session.outbox) > 0; session.acknowledged++ {
		session.outbox = session.outbox[1:]
	}
	p.answer(from.id)
}

func (p *process) answer(id ID) {
	if to, session := p.bySession[id], p.served[id]; to != nil {
		confirmed, first, outbox := session.confirmed, session.acknowledged, session.outbox
		p.send(p, to, func() { to.takeAnswer(confirmed, first, outbox) })
	}
}

func (p *process) takeAnswer(confirmed, first uint64, outbox [][]byte) {
	if !p.released {
		p.silent = 0
	}
	for ; p.acknowledged < confirmed; p.acknowledged++ {
		p.outbox = p.outbox[1:]
	}
	for ; !p.dead && p.received >= first && p.received-first < uint64(len(outbox)); p.received++ {
		p.hear(outbox[p.received-first])
	}
}

func (p *process) dropped(cause string) {
	p.require(p.suspect || p.released, "%v was dropped, though it was never away: %s", p, cause)
	p.tally["a process that was away is dropped"]++
	p.exit()
}

func (p *process) hear(body []byte) {
	note, isNote := ParseNote(body)
	var message scheduler.Message
	p.require(isNote || json.Unmarshal(body, &message) == nil, "%v is sent %q", p, body)
	switch {
	case note.Kind == Members:
		p.members = note.Membership
	case note.Kind == Recruit:
		p.sit()
		p.outbox = append(p.outbox, Note{Kind: Offer, Address: p.address()}.Encode())
	case note.Kind == Outcome && p.node == standbyNode || message.Kind == scheduler.Released:
		p.released = true
		p.retire()
	case message.Kind == scheduler.Stale || message.Kind == scheduler.Refused:
		p.retire()
	case message.Kind == scheduler.Welcome:
		p.welcomed()
	case message.Kind == scheduler.Awaited:
		p.require(message.Text == strconv.Itoa(p.answered), "%v has the answer to question %s in place of %d", p, message.Text, p.answered)
		p.answered++
	case message.Kind == scheduler.Passed && p.barriers >= 0:
		p.barriers++
		p.tally["a barrier is passed"]++
		p.after(p.IntN(4*tick), func() { p.say(scheduler.Message{Kind: scheduler.Arrive, Group: 1}) })
	}
}

func (p *process) welcomed() {
	p.joined = true
	if p.loss == 0 && p.slowest <= tick/5 && !p.job.started {
		voters := slices.DeleteFunc(slices.Clone(p.members.Members), func(m Member) bool { return !m.Votes })
		p.require(len(voters) >= 3, "%v has joined a job with %d voters", p, len(voters))
	}
	if p.isWorker() {
		members := make(ids.List, p.job.size.Workers)
		for rank := range members {
			members[rank] = rank
		}
		p.say(scheduler.Message{Kind: scheduler.Open, Group: 1, Spec: &scheduler.GroupSpec{Members: members, Elastic: true}})
		p.say(scheduler.Message{Kind: scheduler.Arrive, Group: 1})
	}
}

func (p *process) tickVoter() {
	p.voter.Tick()
	p.perform()
	for _, member := range p.voter.Membership().Members {
		if other := p.bySession[member.ID]; other.dead && p.reaches(p, other) {
			p.voter.Refused(member.ID)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(p.served)) {
		session, owner := p.served[id], p.bySession[id]
		session.silent++
		if session.silent*tick > peerTimeout || owner != nil && owner.dead && p.reaches(p, owner) {
			p.voter.End(id, "it is dead or silent")
		}
		if session.silent%4 == 0 || p.IntN(4) == 0 {
			p.voter.Acknowledge(id, session.acknowledged)
		}
	}
	if p.voter.Scheduler().HasNews() {
		p.voter.Flush()
	}
}

func (p *process) perform() {
	if p.voter == nil || p.dead {
		return
	}
	effects := p.voter.Drain()
	for _, effect := range effects {
		p.performOne(effect)
	}
	if len(effects) > 0 {
		p.checkState(p.voter)
	}
}

func (p *process) performOne(effect Effect) {
	switch effect := effect.(type) {
	case Packet:
		to := p.bySession[effect.To]
		p.send(p, to, func() {
			err := to.voter.Step(effect.Body)
			p.require(err == nil, "%v", err)
		})
	case Serving:
		p.tally["a new leader serves"]++
		for _, each := range effect.Sessions {
			p.checkInheritance(p, each)
			p.served[each.ID] = &served{each.Received, each.Received, each.Acknowledged, each.Outbox, each.Silent}
		}
	case Deposed:
		p.tally["a leader is deposed"]++
		clear(p.served)
		clear(p.opening)
	case Opened:
		_, reused := p.history[effect.Session]
		p.require(!reused, "session %d is opened twice", effect.Session)
		p.history[effect.Session] = nil
		p.served[effect.Session] = &served{}
		by := p.opening[effect.Session]
		p.send(p, by, func() { by.opened(effect.Session) })
	case Confirmed:
		p.served[effect.Session].confirmed = effect.Count
		if effect.Count > p.confirmed[effect.Session] {
			p.confirmed[effect.Session] = effect.Count
			p.progress(p)
		}
	case Output:
		for _, id := range effect.To {
			session := p.served[id]
			p.checkOutput(p, id, session.acknowledged+uint64(len(session.outbox)), effect.Body)
			session.outbox = append(session.outbox, effect.Body)
			p.answer(id)
		}
	case Ended:
		delete(p.served, effect.Session)
	}
}
