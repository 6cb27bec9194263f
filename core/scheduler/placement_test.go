package scheduler

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
)

// checkSettled is for a map with no learners. even says that hosts do not limit the balance.
func (m *model) checkSettled(even bool) {
	m.Helper()
	hostsOf := func(nodes []int) int {
		hosts := map[int]bool{}
		for _, node := range nodes {
			hosts[m.hostOf(int(m.running[node].session))] = true
		}
		return len(hosts)
	}
	staying := m.staying()
	copies := min(m.size.Replicas, len(staying))
	for _, nodes := range holders(m.shown) {
		if len(nodes) != copies || hostsOf(nodes) != min(copies, hostsOf(staying)) {
			m.Fatalf("a partition is on %v, of %v", nodes, staying)
		}
	}
	if primaries, all := m.loads(); even && (spread(primaries) > 1 || spread(all) > 1) {
		m.Fatalf("nodes %v have %v primaries, and %v copies", staying, primaries, all)
	}
}

// losesState reports, from the map that the nodes have, whether killing a node leaves some partition with no copy.
func (m *model) losesState(node int) bool {
	return slices.ContainsFunc(m.shown.Partitions, func(p Partition) bool { return p.Primary.Node == node && len(p.Backups) == 0 })
}

func TestMapsThroughRandomLossesJoinsAndDrains(t *testing.T) {
	for seed := range uint64(150) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { runRandomJob(t, rand.New(rand.NewPCG(seed, 0))) })
	}
}

func runRandomJob(t *testing.T, random *rand.Rand) {
	size := Size{Workers: 2, Replicas: 2 + random.IntN(2)}
	size.Servers = size.Replicas + random.IntN(4)
	if random.IntN(3) == 0 {
		size = Size{Workers: size.Servers + 3, Vacant: 2, Replicas: size.Replicas}
	}
	hosts := []int{1, 2, 3, 1000}[random.IntN(4)]
	even := hosts == 1 || hosts == 1000
	m := startModel(t, size, true, func(n int) int { return n % hosts })
	m.checkSettled(even)
	var delayed []func()
	for range 30 {
		// Rank 0 stays, so that the job does not end.
		victims := slices.DeleteFunc(m.nodes(), func(node int) bool { return node == 0 || node < size.Workers && size.Servers > 0 })
		switch event := random.IntN(8); {
		case event == 0 && len(victims) > 0:
			victim := victims[random.IntN(len(victims))]
			m.flush()
			if m.running[victim] == nil {
				continue // it has just finished draining
			}
			// Servers that drain cannot outlive the last that stays.
			fatal := m.losesState(victim) || slices.Equal(m.staying(), []int{victim})
			m.kill(victim)
			if failure := m.running[0].failure(Disputed); (failure != nil) != fatal {
				t.Fatalf("after node %d was killed the store has failure %v, with the map %+v", victim, failure, m.shown)
			} else if fatal {
				return
			}
		case event == 1 && len(victims) > 0 && len(m.staying()) > 1:
			victim := victims[random.IntN(len(victims))]
			if victim < size.Workers {
				m.finish(victim)
			}
			if m.running[victim] != nil {
				m.say(victim, Message{Kind: Drain})
			}
		case event == 2 && size.Servers == 0:
			if newcomer := m.start(Application{Rank: -1}); newcomer.joined {
				m.open(newcomer.node)
			}
		case event == 2 || event == 3:
			m.addServer()
		case event == 4:
			m.fillAll()
			m.checkSettled(even)
		default:
			// Reports come late, in any order, and more than once.
			delayed = append(delayed, m.reports()...)
			for range len(delayed) / 3 {
				delayed[random.IntN(len(delayed))]()
			}
			delayed = delayed[max(len(delayed)-64, 0):]
		}
		if failure := m.running[0].failure(Disputed); failure != nil {
			t.Fatal(failure)
		}
	}
	m.fillAll()
	m.checkSettled(even)
	if len(m.staying()) != len(slices.DeleteFunc(m.nodes(), func(node int) bool { return node < size.Workers && size.Servers > 0 })) {
		t.Fatalf("of %v, some that have drained were not released", m.nodes())
	}
}

func TestALossIsSpreadOverTheSurvivors(t *testing.T) {
	for servers := 3; servers <= 20; servers++ {
		m := startModel(t, Size{Workers: 1, Servers: servers, Replicas: 2}, false, ownHosts)
		each := len(m.shown.Partitions) / servers
		m.kill(1 + servers/2)
		if primaries, _ := m.loads(); spread(primaries) > 1 || m.shown.Epoch != 2 || m.shown.Failovers != 1 || !slices.Equal(m.shown.Members, []int{0}) {
			t.Errorf("of %d servers, the survivors lead %v in %+v", servers, primaries, m.shown)
		}
		if made := m.fillAll(); made > 2*each+1 || m.shown.Epoch != 2 {
			t.Errorf("of %d servers, %d copies were made to replace %d, and it took epoch %d", servers, made, 2*each, m.shown.Epoch)
		}
		m.checkSettled(true)
	}
}

func TestAJoinerTakesOnlyItsShareInOneEpoch(t *testing.T) {
	for servers := 2; servers <= 12; servers++ {
		m := startModel(t, Size{Workers: 1, Servers: servers, Replicas: 2}, false, ownHosts)
		if joiner := m.addServer(); joiner.node != 1+servers || len(joiner.roster.Contacts) != 2+servers || m.shown.Epoch != 1 {
			t.Fatalf("the joiner is %+v, in epoch %d", joiner, m.shown.Epoch)
		}
		share := 2 * len(m.shown.Partitions) / (servers + 1)
		if made := m.fillAll(); made != share || m.shown.Epoch != 2 || m.shown.Failovers != 0 {
			t.Errorf("joining %d servers made %d copies, for a share of %d: %+v", servers, made, share, m.shown)
		}
		m.checkSettled(true)
	}
}

func TestTheLossOfAWholeHostLosesNothing(t *testing.T) {
	m := startModel(t, Size{Workers: 8, Replicas: 2}, true, func(n int) int { return n / 4 })
	for rank := range 4 {
		m.kill(rank)
	}
	m.fillAll()
	m.checkSettled(true)
	if failure := m.running[7].failure(Disputed); failure != nil {
		t.Error(failure)
	}
}

func TestLosingEveryCopyIsNamedOnEveryRank(t *testing.T) {
	m := newModel(t, Size{Workers: 2, Servers: 3, Replicas: 2}, true, ownHosts)
	m.form()
	m.open(0)
	m.kill(2)
	m.kill(3)
	m.open(1)
	for rank := range 2 {
		if failure := m.running[rank].failure(Disputed); failure == nil || failure.Code != status.PeerLost ||
			!strings.Contains(failure.Message, "every copy") || !strings.Contains(failure.Message, "server 1") {
			t.Errorf("rank %d heard %v", rank, failure)
		}
	}
	if late := m.addServer(); late.failure(Refused) == nil {
		t.Error("a server joined a job that has failed")
	}
	m.finish(0)
	m.finish(1)
	if ended, failure := m.scheduler.Outcome(); !ended || failure == nil || !strings.Contains(failure.Error(), "every copy") {
		t.Errorf("the job ended with %v", failure)
	}
}

func TestMapsOfALargeJobStaySmall(t *testing.T) {
	size := Size{Workers: 1024, Servers: 64, Replicas: 2}
	m := newModel(t, size, true, func(n int) int { return n / 8 })
	// Only the servers and rank 0 follow, since the others would hear the same.
	for node := range size.Workers + size.Servers {
		application := Application{Server: node >= size.Workers, Rank: node % size.Workers, Size: size, Contact: Contact{HostID: fmt.Sprint(node / 8), Loops: 8}}
		m.scheduler.Receive(Session(node), Message{Kind: Join, Application: &application})
	}
	var current *Map
	heard := func() (messages, bytes int) {
		for _, delivery := range m.scheduler.Drain() {
			if delivery.Message.Kind == Remapped {
				text, _ := json.Marshal(delivery.Message)
				messages, bytes = messages+1, bytes+len(text)
				current, _ = delivery.Message.Map.Apply(current)
			}
		}
		return messages, bytes
	}
	for rank := range size.Workers {
		m.scheduler.Receive(Session(rank), Message{Kind: Open, Group: store, Spec: &m.spec})
	}
	if messages, bytes := heard(); messages != 1 || bytes > 8<<10 {
		t.Errorf("the first map took %d messages, of %d bytes", messages, bytes)
	}
	m.scheduler.Disconnected(Session(size.Workers), "it was killed")
	if messages, bytes := heard(); messages != 1 || bytes > 1<<10 || len(current.Members) != size.Workers {
		t.Errorf("a failover took %d messages, of %d bytes", messages, bytes)
	}
	for index, partition := range current.Partitions {
		for _, learner := range partition.Learners {
			m.scheduler.Receive(Session(partition.Primary.Node), Message{Kind: Filled, Group: store, Partition: index, Node: learner.Node, Step: learner.Since})
		}
	}
	m.scheduler.Flush()
	if messages, bytes := heard(); messages != 1 || bytes > 1<<10 {
		t.Errorf("the refill took %d messages, of %d bytes", messages, bytes)
	}
}

func TestAMalformedMapIsRefused(t *testing.T) {
	m := startModel(t, Size{Workers: 1, Servers: 3, Replicas: 2}, false, ownHosts)
	first := m.shown
	m.kill(1)
	update := *m.shown.updateFrom(first)
	if _, err := update.Apply(m.shown); err == nil {
		t.Error("a version was applied twice")
	}
	for _, changes := range [][]byte{update.Changes[:len(update.Changes)-1], {100, 1, 0, 0, 0}, {0, 1, 0, 255, 255, 255, 255, 15}} {
		update.Changes = changes
		if _, err := update.Apply(first); err == nil {
			t.Errorf("it took %v", changes)
		}
	}
}

// BenchmarkFailover is the scheduler's time for the loss of one of 1,024 workers that all serve.
func BenchmarkFailover(b *testing.B) {
	var sites []site
	for node := range 1024 {
		sites = append(sites, site{node, 1, fmt.Sprint(node / 8), fmt.Sprint(node / 8)})
	}
	first := newPlacement("", 2, sites)
	for b.Loop() {
		p := *first
		p.advance(sites[1:], func(node int) bool { return node > 0 })
	}
}
