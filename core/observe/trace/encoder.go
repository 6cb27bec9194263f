package trace

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"unicode/utf16"
	"unicode/utf8"
)

const (
	// Once a node has maxOwnThreads, further spans share the threads that are left of maxThreads, whatever their key.
	maxOwnThreads = maxThreads - 1024
	maxThreads    = 1<<14 - 1
)

// track is where a span belongs. Spans on one of the format's threads must nest, so a track takes as many
// threads as it has had spans at once.
type track struct {
	kind Kind
	key  string
}

var overflow = track{kind: "others"}

func (t track) String() string {
	if t.key == "" {
		return string(t.kind)
	}
	return fmt.Sprintf("key %s: %s", t.key, t.kind)
}

type thread struct {
	id int
	// freeFrom is when its last span ended.
	freeFrom int64
}

// encoder turns one node's spans into lines of a sharedFile.
type encoder struct {
	Identity
	threads     map[track][]thread
	threadCount int
	lines       []byte
	arguments   []byte
}

func newEncoder(identity Identity) *encoder {
	e := &encoder{Identity: identity, threads: map[track][]thread{}}
	e.lines = e.names()
	return e
}

// take returns the lines so far, which are valid until the next is added.
func (e *encoder) take() (lines []byte) {
	lines, e.lines = e.lines, e.lines[:0]
	return lines
}

// names are the lines that name the process and its threads so far.
func (e *encoder) names() []byte {
	lines := e.appendName(nil, "process_name", e.threadID(0), e.Name)
	for of, threads := range e.threads {
		for index := range threads {
			lines = e.appendThreadName(lines, of, index)
		}
	}
	return lines
}

func (e *encoder) appendThreadName(lines []byte, of track, index int) []byte {
	name := of.String()
	if index > 0 {
		name += fmt.Sprintf(" #%d", index+1)
	}
	return e.appendName(lines, "thread_name", e.threads[of][index].id, name)
}

func (e *encoder) appendName(lines []byte, what string, id int, name string) []byte {
	return fmt.Appendf(lines, `,{"name":"%s","pid":%d,"tid":%d,"args":{"name":%s},"ph":"M"}`+"\n", what, e.Process, id, appendText(nil, name))
}

// threadID differs between processes too, as a system's thread IDs do, in all but the very largest jobs.
func (e *encoder) threadID(number int) int {
	return (e.Process*(maxThreads+1) + number) & math.MaxInt32
}

// place finds a thread that is free for the whole of a span, or nil.
func (e *encoder) place(of track, start int64) *thread {
	index := slices.IndexFunc(e.threads[of], func(l thread) bool { return l.freeFrom <= start })
	switch {
	case index >= 0:
	case e.threadCount >= maxOwnThreads && of != overflow:
		return e.place(overflow, start)
	case e.threadCount == maxThreads:
		return nil
	default:
		e.threadCount++
		index = len(e.threads[of])
		e.threads[of] = append(e.threads[of], thread{id: e.threadID(e.threadCount)})
		e.lines = e.appendThreadName(e.lines, of, index)
	}
	return &e.threads[of][index]
}

// span adds a span and its phases. It reports whether there was a thread for them.
func (e *encoder) span(s *Span) bool {
	on := e.place(s.track, s.start)
	if on == nil {
		return false
	}
	// A last slice of no length would seem to lie after its span, and inside the next.
	on.freeFrom = s.end
	if max(s.start, slices.Max(s.entered[:])) >= s.end {
		on.freeFrom++
	}
	e.arguments = s.appendArguments(e.arguments[:0])
	e.slice(s.name, s.kind, on.id, s.start, on.freeFrom)
	from, present := s.start, ""
	for phase, entered := range s.entered {
		if entered != 0 {
			until := min(max(entered, from), s.end)
			e.slice(present, s.kind, on.id, from, until)
			from, present = until, phaseNames[phase]
		}
	}
	e.slice(present, s.kind, on.id, from, on.freeFrom)
	return true
}

// slice adds nothing for no name.
func (e *encoder) slice(name string, kind Kind, id int, start, end int64) {
	if name == "" {
		return
	}
	line := appendText(append(e.lines, `,{"name":`...), name)
	line = appendText(append(line, `,"cat":`...), string(kind))
	line = appendNumber(line, "pid", int64(e.Process))
	line = appendNumber(line, "tid", int64(id))
	line = appendNumber(line, "ts", start)
	line = appendNumber(line, "dur", end-start)
	line = append(append(line, `,"args":{`...), e.arguments...)
	e.lines = append(line, `},"ph":"X"}`+"\n"...)
}

func (e *encoder) dropped(count int) {
	e.lines = fmt.Appendf(e.lines, `,{"name":"spans dropped","pid":%d,"tid":%d,"ts":%d,"s":"p","args":{"count":%d},"ph":"i"}`+"\n",
		e.Process, e.threadID(0), now(), count)
}

func (s *Span) appendArguments(text []byte) []byte {
	text = strconv.AppendInt(append(text, `"bytes":`...), int64(s.bytes), 10)
	for _, argument := range [...]struct{ name, value string }{{`,"key":`, plain(s.key)}, {`,"group":`, s.group}, {`,"error":`, s.failure}} {
		if argument.value != "" {
			text = appendText(append(text, argument.name...), argument.value)
		}
	}
	if s.hasRound {
		text = appendNumber(appendNumber(text, "step", int64(s.step)), "round", int64(s.turn))
	}
	if s.chunk > 0 {
		text = appendNumber(text, "chunk", int64(s.chunk-1))
	}
	if s.rank > 0 {
		text = appendNumber(text, "last_rank", int64(s.rank-1))
	}
	return text
}

// plain takes a key out of its quotes, unless JSON could not hold it then.
func plain(key string) string {
	if name, err := strconv.Unquote(key); err == nil && name != "" && utf8.ValidString(name) {
		return name
	}
	return key
}

func appendNumber(line []byte, name string, value int64) []byte {
	line = append(append(append(line, `,"`...), name...), `":`...)
	return strconv.AppendInt(line, value, 10)
}

// appendText adds a JSON string with nothing unprintable in it, so that the file is safe to show on a terminal.
func appendText(line []byte, text string) []byte {
	line = append(line, '"')
	for _, character := range text {
		switch {
		case character == '"' || character == '\\':
			line = append(line, '\\', byte(character))
		case strconv.IsPrint(character):
			line = utf8.AppendRune(line, character)
		default:
			for _, unit := range utf16.AppendRune(nil, character) {
				line = fmt.Appendf(line, `\u%04x`, unit)
			}
		}
	}
	return append(line, '"')
}
