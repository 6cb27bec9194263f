package replica

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// cluster is some logs, the links between them, and a scheduler. Nothing moves until a test says so.
type cluster struct {
	t         *testing.T
	random    *rand.Rand
	history   history
	limits    Limits
	current   *scheduler.Map
	nodes     []*process // the latest process of each node
	processes []*process // all that ever ran
	reports   []report   // on their way to the scheduler
	// maxInFlight is the room of each link, in frames.
	maxInFlight int
}

type report struct {
	from      *process
	partition int
	learner   scheduler.Learner
}

// news is a map, with the processes that its nodes stand for.
type news struct {
	*scheduler.Map
	nodes []*process
}

type process struct {
	*cluster
	place Place
	pool  buffer.Pool
	log   *Log
	store *store
	dead  bool

	unheard  []news
	peers    []*process // by node, as last heard
	awake    []bool     // by node
	deferred []func()
	inFlight []sentFrame
}

// sentFrame borrows its payload until it arrives, so a write under a link shows.
type sentFrame struct {
	wire.Frame
	lender transport.Lender
	to     *process
}

func (p *process) Wake(to Place)         { p.awake[to.Node] = true }
func (p *process) WindowBytes(Place) int { return 0 }
func (p *process) Defer(work func())     { p.deferred = append(p.deferred, work) }

func newCluster(t *testing.T, seed uint64, nodes, partitions, copies int) *cluster {
	c := &cluster{
		t: t, random: rand.New(rand.NewPCG(seed, 0)), history: newHistory(t, partitions), nodes: make([]*process, nodes), maxInFlight: 8,
		limits:  Limits{BacklogBytes: 4 << 10, CopiedBytes: 256, MinWindowBytes: 1 << 10},
		current: &scheduler.Map{Replicas: copies, Partitions: make([]scheduler.Partition, partitions)},
	}
	for node := range nodes {
		c.start(node)
	}
	c.remap(func(partition int, p *scheduler.Partition) {
		p.Primary = Place{Node: (partition + 1) % nodes}
		for i := 1; i < copies; i++ {
			p.Backups = append(p.Backups, Place{Node: (partition + 1 + i) % nodes})
		}
	})
	t.Cleanup(c.close)
	return c
}

func (c *cluster) start(node int) {
	p := &process{cluster: c, place: Place{Node: node}, awake: make([]bool, len(c.nodes))}
	p.pool.Source = func(bufferBytes, _ int) (buffer.Mapping, error) { return heapMapping(make([]byte, 2*bufferBytes)), nil }
	p.store = newStore(p, len(c.current.Partitions))
	p.log = New(7, p.place, &p.pool, p, p.store)
	p.log.limits = c.limits
	c.nodes[node] = p
	c.processes = append(c.processes, p)
}

type heapMapping []byte

func (m heapMapping) Bytes() []byte { return m }
func (heapMapping) Free()           {}

func (c *cluster) close() {
	for _, p := range c.processes {
		p.log.Close()
		for len(p.inFlight) > 0 {
			p.take(0).release()
		}
		p.pool.Trim()
		p.pool.Trim()
		if !c.t.Failed() && (p.pool.MappedBytes() > 0 || p.store.open != nil) {
			c.t.Errorf("node %d has leaked a buffer or a snapshot", p.place.Node)
		}
	}
}

// remap makes the next map by changing a copy of each partition, and sends it.
func (c *cluster) remap(change func(partition int, p *scheduler.Partition)) {
	before, next := c.current, *c.current
	next.Version++
	next.Partitions = slices.Clone(before.Partitions)
	c.current = &next
	for i := range next.Partitions {
		p := &next.Partitions[i]
		p.Backups, p.Learners = slices.Clone(p.Backups), slices.Clone(p.Learners)
		change(i, p)
		if p.Primary != before.Partitions[i].Primary {
			next.Epoch = before.Epoch + 1
			for j := range p.Learners {
				p.Learners[j].Since = next.Version
			}
		}
	}
	for _, p := range c.nodes {
		p.unheard = append(p.unheard, news{&next, slices.Clone(c.nodes)})
	}
}

// drop takes a node's copy away. If that is the primary, it promotes any backup.
func (c *cluster) drop(p *scheduler.Partition, node int) {
	if p.Primary.Node == node {
		c.promote(p)
	}
	p.Backups = slices.DeleteFunc(p.Backups, func(backup Place) bool { return backup.Node == node })
	p.Learners = slices.DeleteFunc(p.Learners, func(learner scheduler.Learner) bool { return learner.Node == node })
}

func (c *cluster) promote(p *scheduler.Partition) {
	chosen := &p.Backups[c.random.IntN(len(p.Backups))]
	p.Primary, *chosen = *chosen, p.Primary
}

func (c *cluster) addLearner(p *scheduler.Partition, node int) {
	if place := (Place{Node: node}); !slices.Contains(p.Copies(), place) {
		p.Learners = append(p.Learners, scheduler.Learner{Copy: place, Since: c.current.Version})
	}
}

func isOnlyCopy(p scheduler.Partition, node int) bool {
	return p.Primary.Node == node && len(p.Backups) == 0
}

// replace gives a node to a new process, unless that would lose a partition. The old one hears no more maps. Unless it
// is killed, it goes on as if it had only been frozen.
func (c *cluster) replace(node int, kill bool) {
	if slices.ContainsFunc(c.current.Partitions, func(p scheduler.Partition) bool { return isOnlyCopy(p, node) }) {
		return
	}
	c.nodes[node].dead = kill
	c.start(node)
	c.remap(func(_ int, p *scheduler.Partition) {
		c.drop(p, node)
		if c.random.IntN(2) == 0 {
			c.addLearner(p, node)
		}
	})
}

func (c *cluster) takeReport() bool {
	if len(c.reports) == 0 {
		return false
	}
	r := c.reports[0]
	c.reports = c.reports[1:]
	c.remap(func(partition int, p *scheduler.Partition) {
		if at := slices.Index(p.Learners, r.learner); partition == r.partition && at >= 0 && c.nodes[p.Primary.Node] == r.from {
			p.Learners = slices.Delete(p.Learners, at, at+1)
			p.Backups = append(p.Backups, r.learner.Copy)
		}
	})
	return true
}

func (p *process) hear() bool {
	if len(p.unheard) == 0 {
		return false
	}
	next := p.unheard[0]
	p.unheard = p.unheard[1:]
	p.peers = next.nodes
	p.log.Remap(next.Map)
	return true
}

func (p *process) runDeferred() bool {
	ran := len(p.deferred) > 0
	for len(p.deferred) > 0 {
		work := p.deferred[0]
		p.deferred = p.deferred[1:]
		work()
	}
	return ran
}

func (p *process) send(node int) bool {
	if !p.awake[node] {
		return false
	}
	sent, inFlight := sentFrame{to: p.peers[node]}, 0
	for _, other := range p.inFlight {
		if other.to == sent.to {
			inFlight++
		}
	}
	if inFlight >= p.maxInFlight {
		return false
	}
	if sent.lender, p.awake[node] = p.log.Next(Place{Node: node}, &sent.Frame); !p.awake[node] {
		return false
	}
	if len(sent.Meta) > wire.MaxMetaBytes || sent.Group != 7 || sent.Service != wire.ServiceReplica {
		p.t.Fatalf("a frame has the header %+v and %d bytes of fields", sent.Header, len(sent.Meta))
	}
	sent.Meta = bytes.Clone(sent.Meta)
	p.inFlight = append(p.inFlight, sent)
	return true
}

func (p *process) take(at int) sentFrame {
	sent := p.inFlight[at]
	p.inFlight = slices.Delete(p.inFlight, at, at+1)
	return sent
}

func (f sentFrame) release() {
	if f.lender != nil {
		f.lender.Release()
	}
}

// deliver passes on the oldest frame for a node. Two processes have a link only while each takes the other for its node.
func (p *process) deliver(node int) bool {
	at := slices.IndexFunc(p.inFlight, func(f sentFrame) bool { return f.to.place.Node == node })
	if at < 0 {
		return false
	}
	sent := p.take(at)
	defer sent.release()
	if to := sent.to; !to.dead && (to.peers == nil || to.peers[p.place.Node] == p) {
		if err := to.log.Receive(p.place, &sent.Frame); err != nil {
			p.t.Fatal(err)
		}
	}
	return true
}

// step does all that the processes can do at once, apart from those that are held.
func (c *cluster) step(held ...*process) (moved bool) {
	for _, p := range c.processes {
		if p.dead || slices.Contains(held, p) {
			continue
		}
		moved = p.hear() || moved
		moved = p.runDeferred() || moved
		for node, to := range c.nodes {
			moved = p.send(node) || moved
			moved = !slices.Contains(held, to) && p.deliver(node) || moved
		}
	}
	return c.takeReport() || moved
}

func (c *cluster) settle(held ...*process) {
	for steps := 0; c.step(held...); steps++ {
		if steps > 100_000 {
			c.t.Fatal("the cluster never settles")
		}
	}
}
