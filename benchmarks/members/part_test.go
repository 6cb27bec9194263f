package main

import (
	"path/filepath"
	"testing"
)

// live runs every phase of a job in this process, and returns the gauges after each.
func live(t *testing.T, members int) map[string]gauges {
	environment := map[string]string{"GRADWIRE_TRANSPORT": "tcp", "GRADWIRE_TOKEN": "the tests' own token"}
	rendezvous := "file://" + filepath.Join(t.TempDir(), "job")
	whole := newPart(job{members, 8, rendezvous, func(name string) string { return environment[name] }}, 0, members)
	after := map[string]gauges{}
	for _, step := range phases {
		if err := whole.run(step); err != nil {
			t.Fatal(err)
		}
		after[step.name] = whole.measure()
		t.Logf("%d members, after %s: %+v", members, step.name, after[step.name])
	}
	return after
}

func TestWhatANodeHoldsAndSendsGrowsNoFasterThanTheJob(t *testing.T) {
	const fewer, growth = 24, 4
	small, large := live(t, fewer), live(t, growth*fewer)
	if links := large["barrier"].Links; links > 0 {
		t.Errorf("joining, opening and a barrier opened %d links", links)
	}
	used, closed := large["all-reduce of 256 KiB"].Links, large["close"].Links
	if closed > used || used > fewer {
		t.Errorf("a node had %d links after its all-reduces, and %d after closing", used, closed)
	}
	for _, name := range []string{"barrier", "close"} {
		if before, after := small[name].Memory, large[name].Memory; after > growth*before {
			t.Errorf("after %s, a node's memory grew from %d bytes to %d", name, before, after)
		}
	}
	if before, after := small["barrier"].ControlBytes, large["barrier"].ControlBytes; after > (growth+1)*before {
		t.Errorf("a node's bytes to and from the scheduler grew from %d to %d", before, after)
	}
	// How much news is merged depends on timing. With none, a node hears of each other's arrival, and three times of its leaving.
	if messages := large["leave"].ControlMessages; messages > 4*growth*fewer+16 {
		t.Errorf("a node had %d messages to and from the scheduler", messages)
	}
}
