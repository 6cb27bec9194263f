package scheduler

import "testing"

func TestASurveyIsRelayedBoundedAndHarmless(t *testing.T) {
	const workers, surveyor = 256, Session(1000)
	size := Size{Workers: workers}
	scheduler := NewScheduler(size, 0)
	for rank := range workers {
		scheduler.Receive(Session(rank), Message{Kind: Join, Application: &Application{Rank: rank, Size: size, Contact: Contact{PID: 100 + rank}}})
	}
	scheduler.Disconnected(7, "it was killed")
	scheduler.Drain()

	scheduler.Receive(surveyor, Message{Kind: Survey})
	sent := scheduler.Drain()
	if want := (Status{Name: "rank 7", Role: "worker", Rank: 7, PID: 107, State: "lost"}); sent[0].To[0] != surveyor || sent[0].Message.Census.Nodes[7] != want {
		t.Fatalf("the first delivery is %+v", sent[0])
	}
	poll := sent[1].Message.Poll
	if polls := len(sent[1].To); polls != workers-1 || poll.Limit*workers > surveyItems {
		t.Fatalf("%d nodes were polled, for %d items each", polls, poll.Limit)
	}

	report := &Report{BytesSent: 5}
	scheduler.Receive(3, Message{Kind: Reported, Node: 9, Poll: poll, Report: report})
	if sent = scheduler.Drain(); len(sent) != 1 || sent[0].To[0] != surveyor || sent[0].Message.Node != 3 || sent[0].Message.Report != report {
		t.Fatalf("a report led to %+v", sent)
	}

	scheduler.Receive(3, Message{Kind: Reported, Poll: &Poll{Surveyor: 4}, Report: report})
	scheduler.Receive(3, Message{Kind: Reported})
	scheduler.Receive(surveyor, Message{Kind: Reported, Poll: poll, Report: report})
	scheduler.Disconnected(surveyor, "it hung up")
	if sent = scheduler.Drain(); len(sent) > 0 {
		t.Fatalf("stray reports and the surveyor's leaving led to %+v", sent)
	}
}
