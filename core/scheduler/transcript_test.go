package scheduler

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
)

// A transcript has a line for each input, "SESSION VERB ARGUMENTS -> DELIVERIES". A delivery is "SESSIONS:KIND",
// with the node that it concerns after a slash, and "!" if it carries a failure. Sessions are single digits.
// News is flushed after each input that does not end in "...".
type transcript struct {
	size Size
	host int
	text string
	// failure is part of some failure that is delivered.
	failure string
	ended   bool
}

const formedPair = `
	0 worker 0 -> 0:missing
	1 worker 1 -> 01:listed 0:welcome/0 1:welcome/1`

const openedPair = formedPair + `
	0 open 1 keyed 0 1 ->
	1 open 1 keyed 0 1 ->`

var transcripts = map[string]transcript{
	"missing ranks are assigned around named ones": {size: Size{Workers: 2, Servers: 1}, host: -1, text: `
		0 worker -1 -> 0:missing
		1 server -1 -> 101:missing
		2 worker 0 -> 201:listed 2:welcome/0 0:welcome/1 1:welcome/2`},
	"a rank claimed twice stops the job": {size: Size{Workers: 3}, failure: "two processes claim rank 1", ended: true, text: `
		0 worker 1 -> 0:missing
		1 worker 1 -> 01:refused!
		2 worker 0 -> 2:refused!`},
	"an applicant is lost": {size: Size{Workers: 3}, failure: "waited for rank 2", ended: true, text: `
		0 worker 0 -> 0:missing
		1 worker 1 -> 101:missing
		1 disconnect -> 01:refused!`},
	"a latecomer disturbs nobody": {size: Size{Workers: 2}, failure: "two processes claim rank 1", text: openedPair + `
		2 worker 1 -> 2:refused!
		2 disconnect ->
		0 arrive 1 ->
		1 arrive 1 -> 01:passed`},
	"barriers count each member once, and repeat": {size: Size{Workers: 2}, text: openedPair + `
		0 arrive 1 ->
		0 arrive 1 ->
		0 inquire 1 -> 0:awaited[1]
		1 arrive 1 -> 01:passed
		1 arrive 1 ->
		1 inquire 1 -> 1:awaited[0]
		0 arrive 1 -> 01:passed`},
	"members differ on the settings": {size: Size{Workers: 2}, failure: "keyed on rank 0 but plain on rank 1", text: formedPair + `
		0 open 1 keyed 0 1 ->
		1 open 1 plain 0 1 -> 01:disputed!`},
	"members differ on the ranks": {size: Size{Workers: 2}, failure: "same ranks", text: formedPair + `
		0 open 1 keyed 0 1 ->
		1 open 2 keyed 1 0 -> 10:disputed!`},
	"a finished worker serves while it is needed": {size: Size{Workers: 2}, ended: true, text: openedPair + `
		1 leave 1 -> 01:left/1
		1 finish -> 01:finished/1
		0 leave 1 -> 01:left/0 01:dissolved 1:released 0:gone/1
		0 finish -> 0:finished/0 0:released`},
	"the scheduler's host leaves last": {size: Size{Workers: 2}, ended: true, text: formedPair + `
		0 finish -> 01:finished/0
		1 finish -> 01:finished/1 01:released`},
	"a lost member fails the job": {size: Size{Workers: 2}, failure: "rank 1 (pid 1", ended: true, text: openedPair + `
		1 disconnect -> 01:lost/1!
		2 worker 1 -> 2:stale
		0 leave 1 -> 0:left/0 0:dissolved
		0 finish -> 0:finished/0 0:released!`},
	"held news is merged, and nothing overtakes it": {size: Size{Workers: 4}, failure: "rank 3 (pid 3", text: `
		0 worker 0 ... -> 0:missing
		1 worker 1 ... -> 1:missing
		2 worker 2 -> 2012:missing
		3 worker 3 -> 0123:listed 0:welcome/0 1:welcome/1 2:welcome/2 3:welcome/3
		1 open 1 plain 0 1 2 3 ->
		2 open 1 plain 0 1 2 3 ->
		2 leave 1 ... ->
		2 finish ... -> 2:released
		1 leave 1 ... ->
		1 finish ... -> 1:released
		3 disconnect ... -> 03:left/12 03:finished/12 03:gone/12 03:lost/3!`},
	"a worker that closed everything may vanish": {size: Size{Workers: 2}, text: formedPair + `
		1 open 1 plain 0 1 ->
		1 leave 1 -> 01:left/1
		1 disconnect -> 0:gone/1`},
}

func TestTranscripts(t *testing.T) {
	for name, script := range transcripts {
		t.Run(name, func(t *testing.T) {
			scheduler, failures := NewScheduler(script.size, script.host), ""
			for line := range strings.Lines(strings.TrimSpace(script.text)) {
				input, want, _ := strings.Cut(line, "->")
				feed(scheduler, script.size, strings.Fields(input))
				if !strings.Contains(input, "...") {
					scheduler.Flush()
				}
				deliveries := scheduler.Drain()
				if got := render(deliveries); got != strings.TrimSpace(want) {
					t.Fatalf("%s: got %q, want %q", strings.TrimSpace(input), got, strings.TrimSpace(want))
				}
				for _, delivery := range deliveries {
					failures += fmt.Sprintln(delivery.Message.Failure.Err())
				}
			}
			if ended, _ := scheduler.Outcome(); ended != script.ended || !strings.Contains(failures, script.failure) {
				t.Errorf("ended is %t, after these failures:\n%s", ended, failures)
			}
		})
	}
}

func feed(scheduler *Scheduler, size Size, words []string) {
	var numbers []int
	for _, word := range words {
		if number, err := strconv.Atoi(word); err == nil {
			numbers = append(numbers, number)
		}
	}
	session, message := Session(numbers[0]), Message{Kind: Kind(words[1])}
	switch words[1] {
	case "disconnect":
		scheduler.Disconnected(session, "its connection closed")
		return
	case "worker", "server":
		message.Kind = Join
		message.Application = &Application{Server: words[1] == "server", Rank: numbers[1], Size: size, Contact: Contact{PID: numbers[0]}}
	case "open":
		message.Spec = &GroupSpec{Label: "store 0", Settings: words[3], Members: numbers[2:]}
		if words[3] == "keyed" {
			message.Spec.Servers = numbers[2:]
		}
		fallthrough
	case "leave", "arrive", "inquire":
		message.Group = uint64(numbers[1])
	}
	scheduler.Receive(session, message)
}

func digits(numbers any) string {
	return strings.NewReplacer("[", "", "]", "", " ", "").Replace(fmt.Sprint(numbers))
}

func render(deliveries []Delivery) string {
	var receivers, texts []string
	for _, delivery := range deliveries {
		message := delivery.Message
		text := string(message.Kind)
		if message.Kind == Welcome || message.Kind == Lost {
			text += fmt.Sprintf("/%d", message.Node)
		}
		if slices.Contains([]Kind{Left, Finished, Gone}, message.Kind) {
			text += "/" + digits(message.Nodes)
		}
		if message.Kind == Awaited {
			text += fmt.Sprint(message.Nodes)
		}
		if message.Failure != nil {
			text += "!"
		}
		if len(texts) == 0 || texts[len(texts)-1] != text {
			receivers, texts = append(receivers, ""), append(texts, text)
		}
		receivers[len(receivers)-1] += digits(delivery.To)
	}
	for i := range texts {
		texts[i] = receivers[i] + ":" + texts[i]
	}
	return strings.Join(texts, " ")
}

func TestAnApplicantOfAnotherSizeIsRefused(t *testing.T) {
	scheduler := NewScheduler(Size{Workers: 2}, 0)
	feed(scheduler, Size{Workers: 3}, []string{"0", "worker", "1"})
	if _, failure := scheduler.Outcome(); status.CodeOf(failure) != status.Config || !strings.Contains(failure.Error(), "3 workers") {
		t.Errorf("the outcome is %v", failure)
	}
}
