package scheduler

import (
	"slices"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
)

func wantFailure(t *testing.T, failure *status.Error, code status.Code, text string) {
	t.Helper()
	if failure == nil || failure.Code != code || !strings.Contains(failure.Message, text) {
		t.Errorf("got %+v, want code %d and %q", failure, code, text)
	}
}

func (m *model) wantRunning(nodes ...int) {
	m.Helper()
	if !slices.Equal(m.nodes(), nodes) {
		m.Fatalf("nodes %v run, want %v", m.nodes(), nodes)
	}
}

func (m *model) wantSuccess() {
	m.Helper()
	if ended, failure := m.scheduler.Outcome(); !ended || failure != nil {
		m.Errorf("ended is %t, with %v", ended, failure)
	}
}

func TestProcessesThatDisagreeAreNamed(t *testing.T) {
	size := Size{Workers: 3, Vacant: 1, Servers: 2, Replicas: 2}
	for text, application := range map[string]Application{
		"GRADWIRE_REPLICAS=(unset), but the scheduler has 2": {Server: true, Size: Size{Workers: 3, Vacant: 1, Servers: 2}},
		"GRADWIRE_MAX_WORKERS=2, but the scheduler has 3":    {Server: true, Size: Size{Workers: 2, Servers: 2, Replicas: 2}},
		"expects 3 workers and 2 servers":                    {Server: true, Size: Size{Workers: 3, Servers: 2, Replicas: 2}},
		"server 0 (pid 10":                                   {Server: true, Program: true},
	} {
		m := newModel(t, size, true, ownHosts)
		waiting := m.start(Application{})
		m.start(application)
		wantFailure(t, waiting.failure(Refused), status.Config, text)

		m = startModel(t, size, true, ownHosts)
		application.Joins = true
		wantFailure(t, m.start(application).failure(Refused), status.Config, text)
		m.wantRunning(0, 1, 3, 4)
	}
}

func TestTheDefaultNumberOfCopies(t *testing.T) {
	for _, c := range []struct {
		size             Size
		elastic, program bool
		want             int
	}{
		{Size{Workers: 2, Servers: 2}, true, false, ElasticReplicas},
		{Size{Workers: 3}, true, false, ElasticReplicas},
		{Size{Workers: 3, Servers: 1}, true, false, 1},
		{Size{Workers: 2, Servers: 2}, false, false, 1},
		{Size{Workers: 2, Servers: 2}, true, true, 1},
		{Size{Workers: 2, Servers: 2, Replicas: 1}, true, false, 1},
		{Size{Workers: 2, Servers: 4, Replicas: 3}, false, false, 3},
	} {
		m := newModel(t, c.size, c.elastic, ownHosts)
		for node := range c.size.Workers + c.size.Servers {
			m.start(Application{Server: node >= c.size.Workers, Rank: -1, Program: c.program && node == c.size.Workers})
		}
		m.open(0)
		copies := 1
		if m.shown != nil {
			copies += len(m.shown.Partitions[0].Backups)
		}
		if copies != c.want || m.scheduler.Replicated() != (c.want > 1) {
			t.Errorf("%+v has %d", c, copies)
		}
		if joiner := m.addServer(); c.want == 1 {
			wantFailure(t, joiner.failure(Refused), status.Config, "--replicas 2")
		} else if !joiner.joined {
			t.Errorf("%+v took no server", c)
		}
	}
}

func TestALostServerIsReplacedAndTheJobSucceeds(t *testing.T) {
	m := startModel(t, Size{Workers: 1, Servers: 2, Replicas: 2}, false, ownHosts)
	if early := m.start(Application{Server: true, Rank: 0}); early.last[Stale].Kind != Stale {
		t.Errorf("a server whose rank is held heard %v", early.last)
	}
	for _, application := range []Application{{Server: true, Rank: 0}, {Server: true, Joins: true, Rank: -1}} {
		old := m.running[1]
		m.kill(1)
		if next := m.start(application); next.node != 1 || next.roster.Contacts[1].Incarnation != old.roster.Contacts[1].Incarnation+1 {
			t.Fatalf("the replacement is %+v", next)
		}
		m.scheduler.Receive(old.session, Message{Kind: Drain})
		m.fillAll()
		m.checkSettled(true)
		m.wantRunning(0, 1, 2)
	}
	m.finish(0)
	m.wantSuccess()
}

func TestServersDrainDownToTheLast(t *testing.T) {
	m := startModel(t, Size{Workers: 1, Servers: 3, Replicas: 2}, false, ownHosts)
	first, second, last := m.running[1], m.running[2], m.running[3]
	m.say(1, Message{Kind: Drain})
	m.wantRunning(0, 1, 2, 3)
	m.fillAll()
	m.say(2, Message{Kind: Drain})
	if !first.released || !second.released || m.shown.Failovers != 0 {
		t.Fatalf("%v run, with %+v", m.nodes(), m.shown)
	}
	m.say(3, Message{Kind: Drain})
	wantFailure(t, last.failure(Refused), status.Resource, "no other server remains")
	wantFailure(t, m.running[0].failure(Disputed), status.PeerLost, "every copy")
}

func TestADrainEndsWhenItCannotGoOn(t *testing.T) {
	t.Run("the job ends", func(t *testing.T) {
		m := startModel(t, Size{Workers: 1, Servers: 3, Replicas: 2}, false, ownHosts)
		m.say(1, Message{Kind: Drain})
		m.finish(0)
		m.wantRunning()
		m.wantSuccess()
	})
	t.Run("every server drains", func(t *testing.T) {
		m := startModel(t, Size{Workers: 1, Servers: 3, Replicas: 2}, false, ownHosts)
		for server := 1; server <= 3; server++ {
			m.say(server, Message{Kind: Drain})
		}
		m.wantRunning(0)
	})
	t.Run("the job is not replicated", func(t *testing.T) {
		m := startModel(t, Size{Workers: 1, Servers: 2}, false, ownHosts)
		server := m.running[1]
		m.say(1, Message{Kind: Drain})
		wantFailure(t, server.failure(Refused), status.Cancelled, "GRADWIRE_REPLICAS")
		wantFailure(t, m.running[0].failure(Lost), status.PeerLost, "server 0")
	})
}

func TestAWorkerHandsOverUnlessTheJobIsEnding(t *testing.T) {
	m := startModel(t, Size{Workers: 4, Replicas: 2}, true, ownHosts)
	m.finish(3)
	m.wantRunning(0, 1, 2, 3)
	m.say(3, Message{Kind: Drain})
	m.fillAll()
	m.wantRunning(0, 1, 2)

	version := m.shown.Version
	m.finish(1)
	m.finish(2)
	m.say(1, Message{Kind: Drain})
	if m.shown.Version != version {
		t.Errorf("copies moved to the last worker: %+v", m.shown)
	}
	m.finish(0)
	m.wantSuccess()
}

func TestWorkersGrowToTheMaximum(t *testing.T) {
	m := newModel(t, Size{Workers: 5, Vacant: 2, Replicas: 2}, true, ownHosts)
	if early := m.start(Application{Rank: 4}); early.last[Stale].Kind != Stale || m.scheduler.Missing() != "rank 0, rank 1, rank 2" {
		t.Fatalf("an early newcomer heard %v, and the job waits for %s", early.last, m.scheduler.Missing())
	}
	m.form()
	for rank := range 3 {
		m.open(rank)
	}
	for rank := range 3 {
		m.say(rank, Message{Kind: Arrive, Group: store})
	}
	if passed := m.running[0].last[Passed]; !slices.Equal(passed.Nodes, []int{0, 1, 2}) || !m.running[0].roster.Contacts[3].Unfilled() {
		t.Fatalf("the first workers' barrier ended with %+v", passed)
	}
	for _, rank := range []int{4, -1} {
		newcomer := m.start(Application{Rank: rank})
		if len(m.reports()) > 0 {
			t.Error("a newcomer was given copies before it opened the store")
		}
		m.open(newcomer.node)
		m.fillAll()
		m.checkSettled(true)
	}
	m.start(Application{Rank: -1})
	m.wantRunning(0, 1, 2, 3, 4)
}

func TestAReplacementIsNotListedAsItsPredecessor(t *testing.T) {
	m := startModel(t, Size{Workers: 2, Servers: 3, Replicas: 2}, true, ownHosts)
	m.kill(2)
	m.kill(1)
	if replacement := m.start(Application{Rank: 1}); !slices.Equal(replacement.current.Members, []int{0}) || replacement.current.Epoch != 2 {
		t.Errorf("its map is %+v", replacement.current)
	}
}

func TestOneEndOfACutIsDropped(t *testing.T) {
	// Nodes 0 and 1 are workers, and 2 to 4 servers. The first of each pair reports, and the first pair is judged first.
	for name, c := range map[string]struct {
		elastic bool
		cuts    [][2]int
		dropped int
	}{
		"two servers":                    {false, [][2]int{{2, 3}}, 3},
		"a server cut from the others":   {false, [][2]int{{2, 3}, {2, 4}}, 2},
		"a worker that the job needs":    {false, [][2]int{{2, 0}}, 2},
		"an elastic worker":              {true, [][2]int{{0, 2}}, 0},
		"a server cut from every worker": {true, [][2]int{{0, 2}, {1, 2}}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			m := startModel(t, Size{Workers: 2, Servers: 3, Replicas: 2}, c.elastic, ownHosts)
			all := slices.Clone(m.followers)
			for _, cut := range c.cuts {
				m.say(cut[0], Message{Kind: Cut, Node: cut[1]})
			}
			for _, cut := range c.cuts {
				m.say(cut[0], Message{Kind: Unreachable, Node: cut[1], Text: "no route"})
			}
			m.wantRunning(0, 1, 2, 3, 4) // as while the accused are frozen
			for _, cut := range c.cuts {
				answer := all[cut[1]].last[Accused]
				answer.Kind = Answered
				m.scheduler.Receive(all[cut[1]].session, answer)
				m.deliver()
			}
			m.wantRunning(slices.Delete([]int{0, 1, 2, 3, 4}, c.dropped, c.dropped+1)...)
			wantFailure(t, all[c.dropped].failure(Lost), status.PeerLost, "no route")
		})
	}
}

func (m *model) stall(stall Stall, ranks ...int) {
	for _, rank := range ranks {
		m.say(rank, Message{Kind: Stalled, Group: store, Text: string(stall)})
	}
}

func TestOnlyAHungMinorityIsDropped(t *testing.T) {
	start := func() *model { return startModel(t, Size{Workers: 4, Servers: 1}, true, ownHosts) }
	m := start()
	m.stall(Idle, 1, 2, 3)
	m.stall(Waiting, 0)
	m.wantRunning(0, 1, 2, 3, 4)

	m = start()
	m.stall(Idle, 3)
	m.stall("", 3)
	m.stall(Waiting, 0, 1, 2)
	m.wantRunning(0, 1, 2, 3, 4)

	m = start()
	for rank := range 4 {
		m.say(rank, Message{Kind: Arrive, Group: store, Exclusive: true})
	}
	hung := m.running[0]
	m.stall(Idle, 0)
	m.stall(Waiting, 1, 2, 3)
	m.wantRunning(0, 1, 2, 3, 4) // it writes a checkpoint
	m.stall("", 0, 1, 2, 3)
	for rank := range 4 {
		m.say(rank, Message{Kind: Resume, Group: store})
	}
	m.stall(Idle, 0, 1)
	m.stall(Waiting, 2, 3)
	m.wantRunning(2, 3, 4)
	wantFailure(t, hung.failure(Lost), status.PeerLost, "GRADWIRE_STEP_TIMEOUT")
	m.finish(2)
	m.finish(3)
	m.wantSuccess()
}

func TestHungWorkersThatShareCopiesAreDroppedInTurn(t *testing.T) {
	m := startModel(t, Size{Workers: 4, Replicas: 2}, true, ownHosts)
	m.stall(Idle, 0, 1)
	m.stall(Waiting, 2, 3)
	m.wantRunning(1, 2, 3)
	for _, report := range m.reports() {
		report()
	}
	m.flush()
	m.wantRunning(2, 3)
	if failure := m.running[2].failure(Disputed); failure != nil {
		t.Error(failure)
	}
}
