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
	// Once a node has maxOwnLanes, further spans share the lanes that are left of maxLanes, whatever their key.
	maxOwnLanes = maxLanes - 1024
	maxLanes    = 1<<14 - 1
)

// track is where a span belongs. Spans on one of the format's threads must nest, so a track is as many threads,
// its lanes, as it has had spans at once.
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

type lane struct {
	thread int
	// freeFrom is when its last span ended.
	freeFrom int64
}

// encoder turns one node's spans into lines of a sharedFile.
type encoder struct {
	Identity
	lanes     map[track][]lane
	laneCount int
	lines     []byte
	arguments []byte
}

func newEncoder(identity Identity) *encoder {
	e := &encoder{Identity: identity, lanes: map[track][]lane{}}
	e.lines = e.names()
	return e
}

// take returns the lines so far, which are valid until the next is added.
func (e *encoder) take() (lines []byte) {
	lines, e.lines = e.lines, e.lines[:0]
	return lines
}

// names are the lines that name the process and its lanes so far.
func (e *encoder) names() []byte {
	lines := e.appendName(nil, "process_name", e.thread(0), e.Name)
	for of, lanes := range e.lanes {
		for index := range lanes {
			lines = e.appendLaneName(lines, of, index)
		}
	}
	return lines
}

func (e *encoder) appendLaneName(lines []byte, of track, index int) []byte {
	name := of.String()
	if index > 0 {
		name += fmt.Sprintf(" #%d", index+1)
	}
	return e.appendName(lines, "thread_name", e.lanes[of][index].thread, name)
}

func (e *encoder) appendName(lines []byte, what string, thread int, name string) []byte {
	return fmt.Appendf(lines, `,{"name":"%s","pid":%d,"tid":%d,"args":{"name":%s},"ph":"M"}`+"\n", what, e.Process, thread, appendText(nil, name))
}

// thread differs between processes too, as a system's thread IDs do, in all but the very largest jobs.
func (e *encoder) thread(number int) int { return (e.Process*(maxLanes+1) + number) & math.MaxInt32 }

// place finds a lane that is free for the whole of a span, or nil.
func (e *encoder) place(of track, start int64) *lane {
	index := slices.IndexFunc(e.lanes[of], func(l lane) bool { return l.freeFrom <= start })
	switch {
	case index >= 0:
	case e.laneCount >= maxOwnLanes && of != overflow:
		return e.place(overflow, start)
	case e.laneCount == maxLanes:
		return nil
	default:
		e.laneCount++
		index, e.lanes[of] = len(e.lanes[of]), append(e.lanes[of], lane{thread: e.thread(e.laneCount)})
		e.lines = e.appendLaneName(e.lines, of, index)
	}
	return &e.lanes[of][index]
}

// span adds a span and its phases. It reports whether there was a lane for them.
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
	e.slice(s.name, s.kind, on.thread, s.start, on.freeFrom)
	from, present := s.start, ""
	for phase, entered := range s.entered {
		if entered != 0 {
			until := min(max(entered, from), s.end)
			e.slice(present, s.kind, on.thread, from, until)
			from, present = until, phaseNames[phase]
		}
	}
	e.slice(present, s.kind, on.thread, from, on.freeFrom)
	return true
}

// slice adds nothing for no name.
func (e *encoder) slice(name string, kind Kind, thread int, start, end int64) {
	if name == "" {
		return
	}
	line := appendText(append(e.lines, `,{"name":`...), name)
	line = appendText(append(line, `,"cat":`...), string(kind))
	line = appendNumber(line, "pid", int64(e.Process))
	line = appendNumber(line, "tid", int64(thread))
	line = appendNumber(line, "ts", start)
	line = appendNumber(line, "dur", end-start)
	line = append(append(line, `,"args":{`...), e.arguments...)
	e.lines = append(line, `},"ph":"X"}`+"\n"...)
}

func (e *encoder) dropped(count int) {
	e.lines = fmt.Appendf(e.lines, `,{"name":"spans dropped","pid":%d,"tid":%d,"ts":%d,"s":"p","args":{"count":%d},"ph":"i"}`+"\n",
		e.Process, e.thread(0), now(), count)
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
	for _, letter := range text {
		switch {
		case letter == '"' || letter == '\\':
			line = append(line, '\\', byte(letter))
		case strconv.IsPrint(letter):
			line = utf8.AppendRune(line, letter)
		default:
			for _, unit := range utf16.AppendRune(nil, letter) {
				line = fmt.Appendf(line, `\u%04x`, unit)
			}
		}
	}
	return append(line, '"')
}
