package replica

import (
	"bytes"
	"encoding/binary"
	"maps"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/scheduler"
)

// proposal is what the checker knows of a record. Its contents follow from its id.
type proposal struct {
	id        uint64
	partition int
	object    uint64
	drops     bool
	metaBytes int // after the id
	buffers   []int
	proposer  *process
	epoch     uint32

	committed, acknowledged bool
	follows                 []uint64 // the object's records before it, once it has committed
}

// history is the one sequence that all copies must apply. The first to apply a record extends it.
type history struct {
	t         *testing.T
	proposals []*proposal
	objects   []map[uint64][]uint64 // by partition: each object's records since it was made
	ready     []uint32              // by partition: the latest epoch in which a primary was ready
}

func newHistory(t *testing.T, partitions int) history {
	return history{t: t, objects: noObjects(partitions), ready: make([]uint32, partitions)}
}

func noObjects(partitions int) (objects []map[uint64][]uint64) {
	for range partitions {
		objects = append(objects, map[uint64][]uint64{})
	}
	return objects
}

func (r *proposal) applyTo(objects map[uint64][]uint64) {
	if r.drops {
		delete(objects, r.object)
	} else {
		objects[r.object] = append(slices.Clip(objects[r.object]), r.id)
	}
}

func (h *history) check(r *proposal, before []uint64) {
	if !r.committed {
		if r.epoch < h.ready[r.partition] {
			h.t.Fatalf("record %d of epoch %d committed after epoch %d was ready", r.id, r.epoch, h.ready[r.partition])
		}
		r.committed = true
		r.follows = h.objects[r.partition][r.object]
		r.applyTo(h.objects[r.partition])
	}
	if !slices.Equal(before, r.follows) {
		h.t.Fatalf("record %d follows %v on one copy, and %v in the history", r.id, before, r.follows)
	}
}

func filler(id uint64, length int) []byte {
	return bytes.Repeat([]byte{byte(id), byte(id >> 8), 1}, length/3+1)[:length]
}

func (r *proposal) meta() []byte {
	return append(binary.LittleEndian.AppendUint64(nil, r.id), filler(r.id, r.metaBytes)...)
}

// store is a State whose objects are the lists of their records.
type store struct {
	*process
	objects   []map[uint64][]uint64
	restoring []*listRestorer // by partition
	open      *listSnapshot
	failure   error
	mayFail   bool
}

func newStore(p *process, partitions int) *store {
	return &store{process: p, objects: noObjects(partitions), restoring: make([]*listRestorer, partitions)}
}

func (s *store) pooled(data []byte) *buffer.Buffer {
	memory, err := s.pool.Copy(data)
	if err != nil {
		s.t.Fatal(err)
	}
	return memory
}

func (s *store) propose(r *proposal) *proposal {
	r.id, r.proposer, r.epoch = uint64(len(s.history.proposals)), s.process, s.log.epoch
	s.history.proposals = append(s.history.proposals, r)
	record := Record{Object: r.object, Meta: r.meta()}
	for i, length := range r.buffers {
		record.Payload = append(record.Payload, s.pooled(filler(r.id+uint64(i), length)))
	}
	s.log.Propose(r.partition, record, r)
	clear(record.Meta)
	return r
}

func (s *store) Apply(partition int, record Record, tag any) error {
	r := s.history.proposals[binary.LittleEndian.Uint64(record.Meta)]
	intact := partition == r.partition && record.Object == r.object && bytes.Equal(record.Meta, r.meta()) && len(record.Payload) == len(r.buffers)
	for i, memory := range record.Payload {
		intact = intact && !memory.Shared() && bytes.Equal(memory.Data, filler(r.id+uint64(i), r.buffers[i]))
		clear(memory.Data) // as an optimizer spoils a gradient
	}
	switch restoring := s.restoring[partition]; {
	case !intact:
		s.t.Fatalf("record %d is not as it was proposed", r.id)
	case (tag != nil) != (r.proposer == s.process && r.epoch == s.log.epoch && s.log.replicas[partition].primary != nil) || tag != nil && tag != r:
		s.t.Fatalf("record %d has the tag %v", r.id, tag)
	case restoring != nil && restoring.object == r.object:
		s.t.Fatalf("record %d came in the middle of its object's snapshot", r.id)
	}
	s.history.check(r, s.objects[partition][r.object])
	r.applyTo(s.objects[partition])
	r.acknowledged = r.acknowledged || tag != nil
	if s.open != nil && s.open.partition == partition && s.open.object == r.object {
		s.open.copied += copiedPerRecord
	}
	return nil
}

func (s *store) Ready(partition int) {
	s.history.ready[partition] = max(s.history.ready[partition], s.log.epoch)
}

func (s *store) Objects(partition int) []uint64 {
	return slices.Sorted(maps.Keys(s.objects[partition]))
}

// Snapshot puts a list of one record in the head. A longer one has a body, with a piece for each.
func (s *store) Snapshot(partition int, object uint64) (head Record, body Snapshot, found bool, err error) {
	list, found := s.objects[partition][object]
	switch {
	case s.open != nil:
		s.t.Fatal("two snapshots are open")
	case len(list) == 1:
		head.Payload = append(head.Payload, s.pooled(binary.LittleEndian.AppendUint64(nil, list[0])))
	case found:
		s.open = &listSnapshot{store: s, partition: partition, object: object, list: list}
		body = s.open
	}
	return head, body, found, nil
}

func (s *store) Restore(partition int, head Record) (Restorer, error) {
	if s.objects[partition][head.Object] != nil || s.restoring[partition] != nil {
		s.t.Fatalf("object %d is restored out of turn", head.Object)
	}
	r := &listRestorer{s, partition, head.Object}
	if len(head.Payload) > 0 {
		return nil, r.Add(nil, head.Payload[0].Data)
	}
	s.restoring[partition] = r
	return r, nil
}

func (s *store) Discard(partition int) {
	clear(s.objects[partition])
	s.restoring[partition] = nil
}

func (s *store) Filled(partition int, learner scheduler.Learner) {
	s.reports = append(s.reports, report{s.process, partition, learner})
}

func (s *store) Fail(err error) {
	if !s.mayFail {
		s.t.Fatal(err)
	}
	s.failure = err
}

const copiedPerRecord = 100

type listSnapshot struct {
	*store
	partition    int
	object       uint64
	list         []uint64
	sent, copied int
}

func (s *listSnapshot) Next() ([]byte, *buffer.Buffer, error) {
	s.copied = max(0, s.copied-copiedPerRecord)
	if s.sent == len(s.list) {
		return nil, nil, nil
	}
	s.sent++
	return []byte{0}, s.pooled(binary.LittleEndian.AppendUint64(nil, s.list[s.sent-1])), nil
}

func (s *listSnapshot) Copied() int       { return s.copied }
func (s *listSnapshot) Progress() float64 { return float64(s.sent) / float64(len(s.list)) }
func (s *listSnapshot) Close()            { s.open = nil }

type listRestorer struct {
	*store
	partition int
	object    uint64
}

func (r *listRestorer) Add(_, data []byte) error {
	r.objects[r.partition][r.object] = append(r.objects[r.partition][r.object], binary.LittleEndian.Uint64(data))
	return nil
}

func (r *listRestorer) Finish() error {
	r.restoring[r.partition] = nil
	return nil
}

// requireConverged is for a cluster that has settled.
func (c *cluster) requireConverged() {
	c.t.Helper()
	for partition, copies := range c.current.Partitions {
		primary := c.nodes[copies.Primary.Node]
		if !primary.log.IsReady(partition) || len(copies.Learners) > 0 {
			c.t.Fatalf("partition %d is stuck at %+v", partition, copies)
		}
		for _, p := range c.nodes {
			want := c.history.objects[partition]
			if !slices.Contains(copies.Copies(), p.place) {
				want = nil
			}
			if got := p.store.objects[partition]; !maps.EqualFunc(got, want, slices.Equal) || p.log.Bytes() > 0 {
				c.t.Fatalf("node %d has %v of partition %d and %d bytes of log, and the history is %v", p.place.Node, got, partition, p.log.Bytes(), want)
			}
		}
	}
	for _, r := range c.history.proposals {
		if r.epoch == c.current.Epoch && !r.acknowledged {
			c.t.Fatalf("record %d never committed", r.id)
		}
	}
}
