package scheduler

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
)

const store = 1

// follower is a process, with what it has heard. Every message reaches it through JSON.
type follower struct {
	session  Session
	node     int
	joined   bool
	roster   Roster
	current  *Map
	last     map[Kind]Message
	released bool
}

func (f *follower) failure(kind Kind) *status.Error { return f.last[kind].Failure }

// model drives a scheduler, and keeps its own account of which copies have their partition's state.
type model struct {
	*testing.T
	scheduler *Scheduler
	size      Size
	spec      GroupSpec
	// hostOf names the host of the n-th process.
	hostOf    func(n int) int
	followers []*follower // by session
	running   map[int]*follower
	// whole has the copies that were there from the start or have been filled, and have been listed ever since.
	whole map[[2]int]bool
	shown *Map
}

func newModel(t *testing.T, size Size, elastic bool, hostOf func(int) int) *model {
	m := &model{T: t, scheduler: NewScheduler(size, -1), size: size, hostOf: hostOf, running: map[int]*follower{}, whole: map[[2]int]bool{}}
	m.spec = GroupSpec{Label: "store 0", Keyed: true, Elastic: elastic}
	for node := range size.Workers + size.Servers {
		if node < size.Workers {
			m.spec.Members = append(m.spec.Members, node)
		} else {
			m.spec.Servers = append(m.spec.Servers, node)
		}
	}
	if size.Servers == 0 {
		m.spec.Servers = m.spec.Members
	}
	return m
}

func ownHosts(n int) int { return n }

// startModel forms a job whose workers all have the store open.
func startModel(t *testing.T, size Size, elastic bool, hostOf func(int) int) *model {
	m := newModel(t, size, elastic, hostOf)
	m.form()
	for rank := range size.Workers - size.Vacant {
		m.open(rank)
	}
	return m
}

func (m *model) form() {
	for rank := range m.size.Workers - m.size.Vacant {
		m.start(Application{Rank: rank})
	}
	for rank := range m.size.Servers {
		m.start(Application{Server: true, Rank: rank})
	}
}

func (m *model) start(application Application) *follower {
	n := len(m.followers)
	f := &follower{session: Session(n), roster: Roster{Size: m.size}, last: map[Kind]Message{}}
	m.followers = append(m.followers, f)
	if application.Size == (Size{}) {
		application.Size = m.size
	}
	application.Contact = Contact{PID: 100 + n, HostID: fmt.Sprint("host ", m.hostOf(n)), Loops: 1 + n%2}
	m.scheduler.Receive(f.session, Message{Kind: Join, Application: &application})
	m.deliver()
	return f
}

func (m *model) addServer() *follower {
	return m.start(Application{Server: true, Joins: true, Rank: -1})
}

func (m *model) open(rank int) { m.say(rank, Message{Kind: Open, Group: store, Spec: &m.spec}) }

func (m *model) say(node int, message Message) {
	m.scheduler.Receive(m.running[node].session, message)
	m.deliver()
}

func (m *model) kill(node int) {
	session := m.running[node].session
	delete(m.running, node)
	m.scheduler.Disconnected(session, "it was killed")
	m.deliver()
}

func (m *model) finish(rank int) {
	m.say(rank, Message{Kind: Leave, Group: store})
	m.say(rank, Message{Kind: Finish})
}

func (m *model) flush() {
	m.scheduler.Flush()
	m.deliver()
}

func (m *model) nodes() []int { return slices.Sorted(maps.Keys(m.running)) }

func (m *model) deliver() {
	for _, delivery := range m.scheduler.Drain() {
		var message Message
		text, _ := json.Marshal(delivery.Message)
		if err := json.Unmarshal(text, &message); err != nil {
			m.Fatal(err)
		}
		for _, session := range delivery.To {
			m.hear(m.followers[session], message)
		}
	}
}

func (m *model) hear(f *follower, message Message) {
	f.last[message.Kind] = message
	switch message.Kind {
	case Listed:
		f.roster.Add(message.Page)
	case Welcome:
		f.node, f.joined = message.Node, true
		m.running[f.node] = f
	case Released:
		f.released = true
		delete(m.running, f.node)
	case Lost:
		if message.Node == f.node && m.running[f.node] == f {
			delete(m.running, f.node)
		}
	case Remapped:
		next, err := message.Map.Apply(f.current)
		if err != nil {
			m.Fatal(err)
		}
		f.current = next
		if m.shown == nil || next.Version > m.shown.Version {
			m.check(next)
			m.shown = next
		} else if !reflect.DeepEqual(next, m.shown) {
			m.Fatalf("node %d has the map %+v, and another %+v", f.node, next, m.shown)
		}
	}
}

// check holds a new map to the rules that the data plane depends on.
func (m *model) check(next *Map) {
	listed, moved := map[[2]int]bool{}, false
	for index, partition := range next.Partitions {
		for i, held := range partition.Copies() {
			key, inSync := [2]int{index, held.Node}, i <= len(partition.Backups)
			m.whole[key] = m.whole[key] || m.shown == nil
			if listed[key] || m.running[held.Node] == nil || inSync && !m.whole[key] || held.Loop >= m.scheduler.roster.Contacts[held.Node].Loops {
				m.Fatalf("version %d gives partition %d a copy that is repeated, dead, empty or on no loop: %+v", next.Version, index, partition)
			}
			listed[key] = true
		}
		if m.shown == nil {
			continue
		}
		earlier := m.shown.Partitions[index]
		moved = moved || earlier.Primary != partition.Primary
		m.checkChange(index, earlier, partition, next.Version)
	}
	maps.DeleteFunc(m.whole, func(key [2]int, _ bool) bool { return !listed[key] })
	if m.shown != nil && next.Epoch != m.shown.Epoch+uint32(weight(moved)) {
		m.Fatalf("epoch %d follows %d, though it is %t that a primary moved", next.Epoch, m.shown.Epoch, moved)
	}
}

func (m *model) checkChange(index int, earlier, next Partition, version uint32) {
	survivors := 0
	for i, old := range earlier.Copies() {
		survivors += weight(i <= len(earlier.Backups) && m.running[old.Node] != nil)
		if slices.ContainsFunc(next.Copies(), func(held Copy) bool { return held.Node == old.Node && held != old }) {
			m.Fatalf("a copy changed loops, from %+v to %+v", earlier, next)
		}
	}
	if 1+len(next.Backups) < min(survivors, m.size.Replicas, len(m.staying())) {
		m.Fatalf("a partition gave up a copy that it needs, from %+v to %+v", earlier, next)
	}
	for _, learner := range next.Learners {
		if earlier.Primary != next.Primary || !slices.Contains(earlier.Learners, learner) {
			m.whole[[2]int{index, learner.Node}] = false
			if learner.Since != version {
				m.Fatalf("version %d starts a fill with an old number: %+v", version, next)
			}
		}
	}
}

// staying are the nodes that should end up with copies.
func (m *model) staying() []int {
	return slices.DeleteFunc(m.nodes(), func(node int) bool {
		record := m.scheduler.nodes[node]
		return record.draining || node < m.size.Workers && (m.size.Servers > 0 || m.scheduler.isReplacement(node) && !record.everOpened)
	})
}

// reports has what each primary would say once its learners were filled.
func (m *model) reports() (reports []func()) {
	for index, partition := range m.shown.Partitions {
		for _, learner := range partition.Learners {
			primary := m.running[partition.Primary.Node]
			reports = append(reports, func() {
				if now := m.shown.Partitions[index]; slices.Contains(now.Learners, learner) && m.running[now.Primary.Node] == primary {
					m.whole[[2]int{index, learner.Node}] = true
				}
				m.scheduler.Receive(primary.session, Message{Kind: Filled, Group: store, Partition: index, Node: learner.Node, Step: learner.Since})
				m.deliver()
			})
		}
	}
	return reports
}

// fillAll returns how many copies were made.
func (m *model) fillAll() int {
	reports := m.reports()
	for _, report := range reports {
		report()
	}
	m.flush()
	if left := len(m.reports()); left > 0 {
		m.Fatalf("%d learners remain after all were filled", left)
	}
	return len(reports)
}

// loads counts each staying node's primaries and copies.
func (m *model) loads() (primaries, copies []int) {
	staying := m.staying()
	primaries, copies = make([]int, len(staying)), make([]int, len(staying))
	for _, partition := range m.shown.Partitions {
		for i, held := range partition.Copies() {
			at := slices.Index(staying, held.Node)
			if at < 0 {
				m.Fatalf("node %d should have no copy, and has one in %+v", held.Node, partition)
			}
			primaries[at] += weight(i == 0)
			copies[at]++
		}
	}
	return primaries, copies
}

func spread(counts []int) int { return slices.Max(counts) - slices.Min(counts) }
