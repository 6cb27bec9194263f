package replica

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/wire"
)

var seeds = flag.Uint64("seeds", 400, "how many seeds the property test runs")

// maxRecordBytes is above the size of every random record.
const maxRecordBytes = 3*metaPerFrame + 2048

func (p *process) proposeAtRandom() {
	random := p.random
	r := &proposal{partition: random.IntN(len(p.store.objects)), object: random.Uint64N(5) * (1<<62 - 1), drops: random.IntN(15) == 0}
	if !p.log.IsReady(r.partition) || p.log.Uncommitted(r.partition) > 6 {
		return
	}
	if random.IntN(100) == 0 {
		r.metaBytes = (1+random.IntN(2))*metaPerFrame - 9 + random.IntN(3)
	}
	for range random.IntN(4) {
		r.buffers = append(r.buffers, random.IntN(2)*random.IntN(400))
	}
	p.store.propose(r)
}

func (c *cluster) changeAtRandom() {
	node, chosen, kind := c.random.IntN(len(c.nodes)), c.random.IntN(len(c.current.Partitions)), c.random.IntN(10)
	if kind < 2 {
		c.replace(node, kind == 0)
		return
	}
	c.remap(func(partition int, p *scheduler.Partition) {
		if partition == chosen && kind < 5 && len(p.Backups) > 0 {
			c.promote(p)
		}
		if partition == chosen && kind >= 4 && kind < 7 && !isOnlyCopy(*p, node) {
			c.drop(p, node)
		}
		if len(p.Copies()) < c.current.Replicas || partition == chosen && kind == 9 {
			c.addLearner(p, node)
		}
	})
}

func (p *process) actAtRandom() {
	switch node, kind := p.random.IntN(len(p.nodes)), p.random.IntN(40); {
	case kind == 0 && p.peers == nil && len(p.unheard) > 1:
		p.unheard = p.unheard[1:] // Its owner makes the log late.
	case kind < 2:
		p.hear()
	case kind < 8:
		p.runDeferred()
	case kind < 11:
		p.proposeAtRandom()
	case kind < 26:
		p.send(node)
	default:
		p.deliver(node)
	}
	if f := p.log.fill; f != nil && (f.backlogBytes > p.limits.BacklogBytes+maxRecordBytes || f.copied() >= p.limits.CopiedBytes+copiedPerRecord) {
		p.t.Fatalf("a fill holds %d bytes of records and %d of copies", f.backlogBytes, f.copied())
	}
}

// requireCommittedRecordsAreSafe holds at every moment: whichever backup is promoted has all that any primary has applied.
func (c *cluster) requireCommittedRecordsAreSafe() {
	for partition, copies := range c.current.Partitions {
		var committed uint64
		for _, p := range c.processes {
			if r := p.log.replicaOf(partition); r != nil {
				committed = max(committed, r.applied)
			}
		}
		for _, place := range append([]Place{copies.Primary}, copies.Backups...) {
			if r := c.nodes[place.Node].log.replicaOf(partition); committed > 0 && (r == nil || r.last() < committed) {
				c.t.Fatalf("node %d lacks record %d of partition %d", place.Node, committed, partition)
			}
		}
	}
}

func TestEveryCopyAppliesOneHistory(t *testing.T) {
	var committed, lost, changes int
	for seed := range *seeds {
		passed := t.Run(fmt.Sprint(seed), func(t *testing.T) {
			c := newCluster(t, seed, 4, 2, 2+int(seed%2))
			calm := []int{60, 400, 1500}[seed%3] // steps between changes of the map
			for range 10_000 {
				p := c.nodes[c.random.IntN(len(c.nodes))]
				if c.random.IntN(5) == 0 {
					p = c.processes[c.random.IntN(len(c.processes))]
				}
				switch {
				case c.random.IntN(calm) == 0:
					c.requireCommittedRecordsAreSafe()
					c.changeAtRandom()
				case c.random.IntN(50) == 0 && c.takeReport():
					c.requireCommittedRecordsAreSafe()
				case !p.dead:
					p.actAtRandom()
				}
			}
			c.settle()
			c.requireConverged()
			changes += int(c.current.Epoch)
			for _, r := range c.history.proposals {
				if r.committed {
					committed++
				} else {
					lost++
				}
			}
		})
		if !passed {
			return
		}
	}
	t.Logf("over %d epochs, %d records committed and %d did not", changes, committed, lost)
}

// pair has one partition, with its primary on node 1 and its backup on node 2.
func pair(t *testing.T) (c *cluster, spare, primary, backup *process) {
	c = newCluster(t, 0, 3, 1, 2)
	c.settle()
	return c, c.nodes[0], c.nodes[1], c.nodes[2]
}

func TestACommitWaitsForTheBackupUntilItIsDropped(t *testing.T) {
	c, _, primary, backup := pair(t)
	r := primary.store.propose(new(proposal))
	if c.settle(backup); r.committed {
		t.Fatal("the record committed without its backup")
	}
	c.remap(func(_ int, p *scheduler.Partition) { c.drop(p, 2) })
	if c.settle(backup); !r.acknowledged {
		t.Fatal("the record still waits")
	}
}

func TestAnOldPrimaryIsFenced(t *testing.T) {
	c, _, old, backup := pair(t)
	c.remap(func(_ int, p *scheduler.Partition) { c.promote(p) })
	backup.hear()
	unheard := old.unheard
	old.unheard = nil
	r := old.store.propose(new(proposal))
	c.settle()
	old.unheard = unheard
	c.settle()
	c.requireConverged()
	if r.committed {
		t.Error("it committed a record")
	}
}

// The primary proposes faster than the link can take its records, to one object or to many.
func TestNeitherAFillNorTrainingStarves(t *testing.T) {
	for _, objects := range []uint64{1, 200} {
		c, _, primary, _ := pair(t)
		train := func() {
			// An object grows with each record, so drops keep those that wait for their turn small.
			primary.store.propose(&proposal{object: c.random.Uint64N(objects), drops: objects > 1 && c.random.IntN(4) == 0, buffers: []int{100}})
		}
		for range 600 {
			train()
		}
		c.settle()
		c.remap(func(_ int, p *scheduler.Partition) {
			c.drop(p, 2)
			c.addLearner(p, 0)
		})
		stalled, steps := 0, 0
		for ; len(c.current.Partitions[0].Learners) > 0; steps++ {
			for primary.log.Uncommitted(0) < 5 {
				train()
			}
			c.step()
			if stalled++; primary.log.Uncommitted(0) < 5 {
				stalled = 0
			}
			if stalled > 100 || steps > 5000 || primary.log.Bytes() > 2*c.limits.BacklogBytes {
				t.Fatalf("after %d steps of a fill, commits have waited for %d, and the log holds %d bytes", steps, stalled, primary.log.Bytes())
			}
		}
		c.settle()
		c.requireConverged()
	}
}

func TestAFillGoesOnThroughAnEpochThatKeepsItsPrimary(t *testing.T) {
	c := newCluster(t, 0, 3, 2, 2)
	c.settle()
	for range 50 {
		c.nodes[1].store.propose(new(proposal))
	}
	c.remap(func(_ int, p *scheduler.Partition) { c.addLearner(p, 0) })
	for len(c.nodes[0].store.objects[0][0]) < 10 {
		c.step()
	}
	c.remap(func(partition int, p *scheduler.Partition) {
		if partition == 1 {
			c.promote(p)
		}
	})
	for c.step() {
		if len(c.nodes[0].store.objects[0][0]) < 10 {
			t.Fatal("the fill began again")
		}
	}
	c.requireConverged()
}

// The new primary holds records that the old one committed, and its fill ends before it has applied them.
func TestAFilledLearnerHasWhatAnEarlierPrimaryCommitted(t *testing.T) {
	c, _, old, backup := pair(t)
	var last *proposal
	for range 6 {
		last = old.store.propose(new(proposal))
	}
	for old.send(2) && old.deliver(2) {
	}
	backup.send(1)
	backup.deliver(1)
	old.runDeferred()
	c.remap(func(_ int, p *scheduler.Partition) {
		c.promote(p)
		c.addLearner(p, 0)
	})
	for c.maxInFlight = 1; c.step(old); {
		c.requireCommittedRecordsAreSafe()
	}
	if !last.committed || len(c.current.Partitions[0].Backups) != 2 {
		t.Fatalf("the test did not get as far as the fill: %+v", c.current.Partitions[0])
	}
}

func TestAnUnfilledCopyIsNeverPromoted(t *testing.T) {
	c, spare, _, _ := pair(t)
	c.remap(func(_ int, p *scheduler.Partition) { c.addLearner(p, 0) })
	c.remap(func(_ int, p *scheduler.Partition) { *p = scheduler.Partition{Primary: spare.place} })
	spare.store.mayFail = true
	c.settle()
	if spare.log.IsReady(0) || !strings.Contains(fmt.Sprint(spare.store.failure), "never filled") {
		t.Errorf("its log reports %v", spare.store.failure)
	}
}

func TestABackupThatRunsOutOfMemoryFailsAndAcknowledgesNothing(t *testing.T) {
	c, _, primary, backup := pair(t)
	exhausted := errors.New("no memory")
	backup.pool.Source = func(int, int) (buffer.Mapping, error) { return nil, exhausted }
	backup.store.mayFail = true
	r := primary.store.propose(&proposal{buffers: []int{wire.MaxPayloadBytes}})
	if c.settle(); r.committed || !errors.Is(backup.store.failure, exhausted) {
		t.Errorf("the backup reports %v, and the record's commit is %v", backup.store.failure, r.committed)
	}
}

func TestFramesOutOfTurnAreRefused(t *testing.T) {
	numbers := func(values ...int) (fields wire.Fields) {
		for _, value := range values {
			fields = fields.Int(value)
		}
		return fields
	}
	for name, frame := range map[string]wire.Frame{
		"a second begin":             {Header: wire.Header{Kind: kindBegin}, Meta: numbers(0)},
		"a commit of what it lacks":  {Header: wire.Header{Kind: kindCommit}, Meta: numbers(1)},
		"a commit with no position":  {Header: wire.Header{Kind: kindCommit}},
		"a fill of a backup":         {Header: wire.Header{Kind: kindHead}, Meta: numbers(0, 0, 0, 0, 0)},
		"the end of no fill":         {Header: wire.Header{Kind: kindFilled}, Meta: numbers(5)},
		"more of no record":          {Header: wire.Header{Kind: kindMore}},
		"a record that is too long":  {Header: wire.Header{Kind: kindAppend}, Meta: numbers(0, 0, 0, 0, 0), Payload: []byte{1}},
		"an unknown kind":            {Header: wire.Header{Kind: kindMore + 1}},
		"an ack of an unsent record": {Header: wire.Header{Kind: kindAck}, Meta: numbers(1, 1, 0)},
	} {
		_, _, from, to := pair(t)
		if frame.Kind == kindAck {
			from, to = to, from
		}
		frame.Ticket = 1
		if to.log.Receive(from.place, &frame) == nil {
			t.Errorf("%s was taken", name)
		}
	}
}

// counter is a State and a Network that allocate nothing.
type counter struct {
	State
	pool     buffer.Pool
	log      *Log
	deferred func()
	applied  int
}

func (c *counter) Apply(int, Record, any) error {
	c.applied++
	return nil
}

func (*counter) Ready(int)             {}
func (*counter) Wake(Place)            {}
func (*counter) WindowBytes(Place) int { return 0 }
func (c *counter) Defer(work func())   { c.deferred = work }

func TestASteadyStreamOfRecordsAllocatesNothing(t *testing.T) {
	ends := []*counter{{}, {}}
	for node, end := range ends {
		end.log = New(1, Place{Node: node}, &end.pool, end, end)
		end.log.Remap(&scheduler.Map{Version: 1, Epoch: 1, Partitions: []scheduler.Partition{{Backups: []Place{{Node: 1}}}}})
		defer end.pool.Close()
	}
	var frame wire.Frame
	exchange := func() {
		for turn := range 8 {
			from, to := ends[turn%2], ends[1-turn%2]
			from.deferred()
			frame = wire.Frame{}
			if lender, ready := from.log.Next(to.log.self, &frame); ready {
				if err := to.log.Receive(from.log.self, &frame); err != nil {
					t.Fatal(err)
				}
				sentFrame{lender: lender}.release()
			}
		}
	}
	exchange()
	record := Record{Meta: slices.Repeat([]byte{1}, 100), Payload: make([]*buffer.Buffer, 1)}
	allocations := testing.AllocsPerRun(100, func() {
		record.Payload[0], _ = ends[0].pool.Get(4096)
		ends[0].log.Propose(0, record, ends[0])
		exchange()
	})
	if allocations > 0 || ends[1].applied != 101 {
		t.Errorf("the backup applied %d records, with %v allocations each", ends[1].applied, allocations)
	}
}
