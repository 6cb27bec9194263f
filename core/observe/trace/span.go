package trace

import "time"

// Phase is a part of a span. A span goes through its phases in this order, and may skip any.
type Phase uint8

// The phases.
const (
	Queue Phase = iota
	Send
	Wait
	Transfer
	Encode
	phaseCount
)

var phaseNames = [phaseCount]string{"queue", "send", "wait", "transfer", "encode"}

// Kind says whose work a span is. Each key has a track of each kind.
type Kind string

// The kinds.
const (
	Calls   Kind = "calls"
	Worker  Kind = "worker"
	Codec   Kind = "codec"
	Rounds  Kind = "rounds"
	Updates Kind = "updates"
)

// Describer names a call. It is asked only if the call is drawn.
type Describer interface {
	Describe() string
}

// Span is work in progress. It belongs to one goroutine at a time, and to the recorder once it has ended.
// Every method does nothing on a nil Span, and is small enough that the check is inlined.
type Span struct {
	recorder *Recorder
	track
	name, group string
	call        Describer
	keys        []*Span

	// Times are microseconds of the wall clock, which all processes of a host share. 0 is never.
	start, end int64
	entered    [phaseCount]int64

	unsent, unanswered int
	hasRound           bool
	step               uint32
	turn               uint64
	bytes              int
	// chunk and rank are one more than their value, so that 0 is none.
	chunk, rank int
	failure     string
}

var now = func() int64 { return time.Now().UnixMicro() }

// Begin starts a span on a key's track. The key is as in messages: a number, or a string in Go's quotes.
func (r *Recorder) Begin(kind Kind, key, name string) *Span {
	if r == nil {
		return nil
	}
	return r.begin(kind, key, name)
}

// begin is kept out of line so that Begin stays small enough to be inlined.
//
//go:noinline
func (r *Recorder) begin(kind Kind, key, name string) *Span {
	return &Span{recorder: r, track: track{kind, key}, name: name, start: now()}
}

// Call starts the span of a request in a group.
func (r *Recorder) Call(group string, call Describer) *Span {
	if r == nil {
		return nil
	}
	return r.call(group, call)
}

func (r *Recorder) call(group string, call Describer) *Span {
	s := r.begin(Calls, "", "")
	s.group = group
	s.call = call
	return s
}

// Key starts the span of a call's use of one key, which begins in the queue, and ends when all that it expects has
// happened, or else with the call. A call that has keys is drawn as those alone.
func (s *Span) Key(key, verb string) *Span {
	if s == nil {
		return nil
	}
	return s.addKey(key, verb)
}

func (s *Span) addKey(key, verb string) *Span {
	use := s.recorder.begin(Worker, key, verb)
	use.group = s.group
	use.entered[Queue] = use.start
	s.keys = append(s.keys, use)
	return use
}

// open is false once the recorder's goroutine may be reading the span.
func (s *Span) open() bool { return s != nil && s.end == 0 }

// Round names the round that the work belongs to.
func (s *Span) Round(step uint32, turn uint64) *Span {
	if s.open() {
		s.hasRound = true
		s.step, s.turn = step, turn
	}
	return s
}

// Chunk names the chunk of the key that the work is on.
func (s *Span) Chunk(index int) *Span {
	if s.open() {
		s.chunk = index + 1
	}
	return s
}

// From names the latest worker whose push the work takes in.
func (s *Span) From(rank int) *Span {
	if s.open() {
		s.rank = rank + 1
	}
	return s
}

// Bytes adds to the data that the work covers.
func (s *Span) Bytes(count int) *Span {
	if s.open() {
		s.bytes += count
	}
	return s
}

// Enter ends the present phase and begins another, unless that has begun before.
func (s *Span) Enter(phase Phase) {
	if s != nil {
		s.enter(phase)
	}
}

func (s *Span) enter(phase Phase) {
	if s.open() && s.entered[phase] == 0 {
		s.entered[phase] = now()
	}
}

// Expect adds to the frames that a key's span has yet to send, and to the answers that it has yet to get.
func (s *Span) Expect(frames, answers int) {
	if s != nil {
		s.unsent += frames
		s.unanswered += answers
	}
}

// Sent counts a frame that a link has taken. The first ends the queueing, and the last begins the wait.
func (s *Span) Sent(bytes int) {
	if s != nil {
		s.sent(bytes)
	}
}

func (s *Span) sent(bytes int) {
	s.Bytes(bytes).enter(Send)
	s.unsent--
	if s.unsent == 0 && s.unanswered > 0 {
		s.enter(Wait)
	} else if s.unsent == 0 {
		s.finish(nil)
	}
}

// Answered counts an answer that has been delivered.
func (s *Span) Answered(bytes int) {
	if s != nil {
		s.answered(bytes)
	}
}

func (s *Span) answered(bytes int) {
	s.Bytes(bytes)
	s.unanswered--
	if s.unanswered == 0 && s.unsent == 0 {
		s.finish(nil)
	}
}

// End hands the span to the recorder, unless it has ended. failure may be nil.
func (s *Span) End(failure error) {
	if s != nil {
		s.finish(failure)
	}
}

func (s *Span) finish(failure error) {
	if !s.open() {
		return
	}
	s.end = max(now(), s.start) // the wall clock can be set back
	for _, use := range s.keys {
		use.finish(failure)
	}
	if s.keys != nil {
		return
	}
	if s.call != nil {
		s.name = s.call.Describe()
		s.call = nil
	}
	if failure != nil {
		s.failure = failure.Error()
	}
	s.recorder.add(s)
}
