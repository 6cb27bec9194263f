package node

import (
	"cmp"
	"iter"
	"maps"
	"time"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/host"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport/shm"
)

// AllGroups stands for every group in Service.Departed.
const AllGroups = 0

// rememberedGroups is how many dissolved groups a site remembers. Late frames trail their group by a round trip or so.
const rememberedGroups = 4096

// Service is a protocol that a loop runs for all groups. Its methods run under that loop's lock.
type Service interface {
	// Departed says that Site.Departure has a new answer for the group, or for AllGroups.
	Departed(group uint64)
	// Dissolved says that no member is left in the group. Frames of it that still arrive must be dropped.
	Dissolved(group uint64)
}

// MemoryHolder is a Service of loop 0 that keeps memory outside the loop's pool.
type MemoryHolder interface {
	// Trim frees what has not been used since the last Trim.
	Trim()
	// Close frees the rest, once the node has stopped.
	Close()
}

// Spreader is a Service of loop 0 that works on the node's other loops too.
type Spreader interface {
	// Spread makes its Service for one of them. It is called for each in order, before any frame arrives.
	Spread(*Site) Service
}

// Server is the Service that holds one loop's share of the keys.
type Server interface {
	Service
	// Close frees its memory, once the node has stopped.
	Close()
	// OpenRounds yields each key that is waiting for workers.
	OpenRounds() iter.Seq[scheduler.Wait]
	ClosedRounds() uint64
	StoredBytes() int
}

// noKeys is the Server of a process that installs none.
type noKeys struct{}

func (noKeys) Departed(uint64)                      {}
func (noKeys) Dissolved(uint64)                     {}
func (noKeys) Close()                               {}
func (noKeys) OpenRounds() iter.Seq[scheduler.Wait] { return func(func(scheduler.Wait) bool) {} }
func (noKeys) ClosedRounds() uint64                 { return 0 }
func (noKeys) StoredBytes() int                     { return 0 }

// Site is one loop of a node, with that loop's own copy of the job's membership. Its methods need only that loop's lock.
type Site struct {
	// Node is for what never changes once the job has formed: ID, Config, Trace, Log and Stop.
	Node *Node
	Loop *loop.Loop

	staging  *shm.Staging // nil until the job has formed
	server   Server
	services []Service // the server among them
	roster   scheduler.Roster

	// Each error says what happened, to a call that needed the node.
	left     map[uint64]map[int]error // by group, until it dissolves
	finished map[int]error            // nodes that have left every group
	replaced map[int]error            // nodes whose ID is now a later process's; left and finished describe that one

	maps           map[uint64]*scheduler.Map // by group, until it dissolves
	dissolved      map[uint64]bool
	dissolvedOrder fifo.Queue[uint64]
}

func (n *Node) newSite(index int) *Site {
	s := &Site{Node: n, server: noKeys{}, maps: map[uint64]*scheduler.Map{},
		left: map[uint64]map[int]error{}, finished: map[int]error{}, replaced: map[int]error{}, dissolved: map[uint64]bool{}}
	hooks := loop.Hooks{Connect: s.connect, Broken: s.linkBroken, Failed: n.stop}
	if n.simulator != nil {
		hooks.Compute = func(job loop.Job) { n.simulator.Compute(s.Loop, job) }
	}
	s.Loop = loop.New(index, hooks)
	return s
}

func (s *Site) trim() {
	s.staging.Trim()
	s.Loop.Pool.Trim()
}

// eachSite runs work under each loop's lock in turn. The caller holds loop 0's.
func (n *Node) eachSite(work func(*Site)) {
	for _, s := range n.sites {
		s.fromLoop0(work)
	}
}

// fromLoop0 runs work under the site's lock. The caller holds loop 0's.
func (s *Site) fromLoop0(work func(*Site)) {
	if s.Loop.Index == 0 {
		work(s)
		return
	}
	s.Loop.Do(func() { work(s) })
}

// Departure is nil while a member may still contribute to the group. Once it is not, this loop handles no more
// frames that the member sent in that group.
func (s *Site) Departure(group uint64, member int) error {
	return cmp.Or(s.left[group][member], s.finished[member], s.replaced[member])
}

// Vacated is Departure for an elastic group, where it holds only until the member is replaced.
func (s *Site) Vacated(group uint64, member int) bool {
	return s.left[group][member] != nil || s.finished[member] != nil
}

// IsReplacement reports whether a node took a departed one's place.
func (s *Site) IsReplacement(node int) bool {
	return s.roster.Contacts != nil && s.roster.Contacts[node].Incarnation > 0
}

// HasDeparted reports whether this loop has cut off one incarnation of a member, or has heard that it left the group.
func (s *Site) HasDeparted(group uint64, member, incarnation int) bool {
	known := s.roster.Contacts[member].Incarnation
	return known > incarnation || known == incarnation && s.Vacated(group, member)
}

// IsDissolved reports whether the group is among the last few thousand to have dissolved.
func (s *Site) IsDissolved(group uint64) bool { return s.dissolved[group] }

// Nodes counts the IDs that the job has given out, or keeps vacant. It grows as servers are added.
func (s *Site) Nodes() int { return len(s.roster.Contacts) }

// Name is what users call a node.
func (s *Site) Name(node int) string { return s.roster.Name(node) }

// Describe names a node and its process.
func (s *Site) Describe(node int) string { return s.roster.Describe(node) }

// Loops is how many loops a node runs. The job must have formed.
func (s *Site) Loops(node int) int { return s.roster.Contacts[node].Loops }

// Now is the time, which a simulator sets. It needs no lock.
func (s *Site) Now() time.Time {
	if simulator := s.Node.simulator; simulator != nil {
		return simulator.Now()
	}
	return host.Now()
}

func (s *Site) announceDeparture(group uint64) {
	for _, service := range s.services {
		service.Departed(group)
	}
}

func (s *Site) membersLeft(group uint64, causes iter.Seq2[int, error]) {
	if s.left[group] == nil {
		s.left[group] = map[int]error{}
	}
	maps.Insert(s.left[group], causes)
	s.announceDeparture(group)
}

func (s *Site) nodesFinished(causes iter.Seq2[int, error]) {
	maps.Insert(s.finished, causes)
	s.announceDeparture(AllGroups)
}

// nodeReplaced follows the ban of the node's last incarnation. Sites share contacts, so nobody writes to it.
func (s *Site) nodeReplaced(node int, cause error, contacts []scheduler.Contact) {
	s.replaced[node] = cause
	s.roster.Contacts = contacts
	delete(s.finished, node)
	for _, left := range s.left {
		delete(left, node)
	}
	s.Loop.Renew(node)
}

func (s *Site) groupDissolved(group uint64) {
	if s.dissolvedOrder.Len() == rememberedGroups {
		delete(s.dissolved, s.dissolvedOrder.Pop())
	}
	s.dissolved[group] = true
	s.dissolvedOrder.Push(group)
	delete(s.left, group)
	for _, service := range s.services {
		service.Dissolved(group)
	}
	delete(s.maps, group)
}
