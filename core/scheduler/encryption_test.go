package scheduler

import (
	"strings"
	"testing"
)

func TestAReplacementThatDisagreesAboutEncryptionIsRefusedByName(t *testing.T) {
	size := Size{Workers: 2, Servers: 1}
	scheduler := NewScheduler(size, -1)
	for _, line := range []string{"0 worker 0", "1 worker 1", "2 server 0"} {
		feed(scheduler, size, strings.Fields(line))
	}
	for session := range Session(2) {
		scheduler.Receive(session, Message{Kind: Open, Group: 1, Spec: &GroupSpec{Members: []int{0, 1}, Servers: []int{2}, Elastic: true}})
	}
	feed(scheduler, size, []string{"1", "disconnect"})
	scheduler.Flush()
	scheduler.Drain()
	scheduler.Receive(3, Message{Kind: Join, Application: &Application{Rank: 1, Size: size, Encryption: "off"}})
	answers := scheduler.Drain()
	if len(answers) != 1 || answers[0].Message.Kind != Refused ||
		!strings.Contains(answers[0].Message.Failure.Message, "has GRADWIRE_ENCRYPTION=off, but the scheduler has auto") {
		t.Fatalf("got %+v", answers)
	}
	feed(scheduler, size, strings.Fields("4 worker 1"))
	if got := render(scheduler.Drain()); !strings.Contains(got, "4:welcome/1") {
		t.Errorf("one that agrees got %q", got)
	}
}
