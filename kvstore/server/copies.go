package server

import (
	"encoding/binary"
	"hash/fnv"
	"maps"
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/published"
	"github.com/gradwire/gradwire/kvstore/replica"
	"github.com/gradwire/gradwire/kvstore/server/directory"
	"github.com/gradwire/gradwire/kvstore/shard"
)

// The objects of a partition's log. Each key's part is one more, numbered from firstKeyObject by the key's ID.
const (
	catalogObject = iota
	lastStepsObject
	versionsObject
	firstKeyObject
)

// copies is all that a replicated group has committed on one loop, in its primaries, backups and learners alike.
// It outlives epochs, and implements replica.State.
type copies struct {
	server     *Server
	id         uint64
	log        *replica.Log
	workspace  *shard.Workspace
	partitions map[int]*partition
	epoch      *epoch
	// failure is that of the group on this loop, in any epoch.
	failure error
}

// partition is one copy of one partition.
type partition struct {
	parts     map[uint32]*shard.Copy // by key ID
	catalog   directory.Catalog
	published *published.Part
	// lastSteps has, by member, the steps that it had ended when it closed a store that is not elastic.
	lastSteps map[int]uint32
}

func newCopies(s *Server, id uint64) *copies {
	c := &copies{server: s, id: id, workspace: shard.NewWorkspace(&s.site.Loop.Pool), partitions: map[int]*partition{}}
	c.workspace.Trace = s.site.Node.Trace
	c.workspace.Disk = &s.disk
	c.log = replica.OnLoop(s.site.Loop, id, c)
	return c
}

func (c *copies) remap(m *scheduler.Map) {
	if c.epoch == nil || c.epoch.number != m.Epoch {
		c.epoch.end()
		c.epoch = newEpoch(c, m)
	}
	c.log.Remap(m)
}

func (c *copies) partition(number int) *partition {
	if c.partitions[number] == nil {
		c.partitions[number] = &partition{parts: map[uint32]*shard.Copy{}, published: published.New(), lastSteps: map[int]uint32{}}
	}
	return c.partitions[number]
}

// Apply implements replica.State. A tag is the shard that proposed the record, or else a function to call.
func (c *copies) Apply(number int, record replica.Record, tag any) (err error) {
	p := c.partition(number)
	switch record.Object {
	case catalogObject:
		err = p.catalog.Apply(record.Meta)
	case lastStepsObject:
		err = p.takeLastSteps(record.Meta)
	case versionsObject:
		err = p.published.Apply(published.Record{Meta: record.Meta, Payload: record.Payload})
	default:
		proposer, _ := tag.(*hosted)
		err = c.applyToPart(number, uint32(record.Object-firstKeyObject), shard.Record{Meta: record.Meta, Payload: record.Payload}, proposer)
	}
	if committed, waits := tag.(func()); waits && err == nil {
		committed()
	}
	return err
}

func (c *copies) applyToPart(number int, key uint32, record shard.Record, proposer *hosted) error {
	parts := c.partition(number).parts
	message, err := record.Message()
	if err != nil {
		return err
	}
	if create, creates := message.(*protocol.Create); creates {
		if proposer != nil {
			parts[key] = proposer.copy
		} else {
			parts[key] = shard.NewCopy(c.workspace, create.Layout, create.Layout.PartIn(number))
		}
		return nil
	}
	part := parts[key]
	if part == nil {
		return wire.Malformed("a record is for key %d, which partition %d does not hold", key, number)
	}
	if _, drops := message.(*protocol.Drop); drops {
		part.Free()
		delete(parts, key)
		return nil
	}
	refusal, err := part.Apply(record, message)
	if err == nil && proposer != nil {
		proposer.notify(0, shard.Applied{Refusal: refusal})
	}
	return err
}

func (p *partition) takeLastSteps(record []byte) error {
	reader := wire.Read(record)
	for len(reader.Rest()) > 0 {
		member := reader.Int(math.MaxInt)
		p.lastSteps[member] = uint32(reader.Int(math.MaxUint32))
	}
	return reader.Err()
}

func encodeLastSteps(steps map[int]uint32) (fields wire.Fields) {
	for _, member := range slices.Sorted(maps.Keys(steps)) {
		fields = fields.Int(member).Int(int(steps[member]))
	}
	return fields
}

// Ready implements replica.State.
func (c *copies) Ready(int) { c.epoch.advance() }

// Objects implements replica.State.
func (c *copies) Objects(number int) []uint64 {
	objects := []uint64{catalogObject, lastStepsObject, versionsObject}
	for _, key := range slices.Sorted(maps.Keys(c.partition(number).parts)) {
		objects = append(objects, firstKeyObject+uint64(key))
	}
	return objects
}

// Snapshot implements replica.State.
func (c *copies) Snapshot(number int, object uint64) (head replica.Record, body replica.Snapshot, found bool, err error) {
	p := c.partition(number)
	head.Object = object
	switch part := p.parts[uint32(object-firstKeyObject)]; {
	case object == catalogObject:
		head.Meta = p.catalog.Encode()
	case object == lastStepsObject:
		head.Meta = encodeLastSteps(p.lastSteps)
	case object == versionsObject:
		head.Meta, body = p.published.Snapshot()
	case part == nil:
		return head, nil, false, nil
	default:
		var own shard.Record
		own, body = part.Snapshot()
		head.Meta, head.Payload = own.Meta, own.Payload
	}
	return head, body, true, nil
}

// Restore implements replica.State.
func (c *copies) Restore(number int, head replica.Record) (replica.Restorer, error) {
	if head.Object == versionsObject {
		return c.partition(number).published.Restore(head.Meta, c.workspace.Pool)
	}
	if head.Object < firstKeyObject {
		return nil, c.Apply(number, head, nil)
	}
	part, restorer, err := shard.RestoreCopy(c.workspace, number, shard.Record{Meta: head.Meta, Payload: head.Payload})
	if err != nil {
		return nil, err
	}
	c.partition(number).parts[uint32(head.Object-firstKeyObject)] = part
	return restorer, nil
}

// Discard implements replica.State.
func (c *copies) Discard(number int) {
	for _, part := range c.partition(number).parts {
		part.Free()
	}
	c.partition(number).published.Free()
	delete(c.partitions, number)
}

// Filled implements replica.State.
func (c *copies) Filled(number int, learner scheduler.Learner) {
	c.server.site.ReportFilled(c.id, number, learner)
}

// Fail implements replica.State. A server that has run out of memory stops, if the job can do without it. So does any
// node with no member to tell, since primaries would wait for it in vain.
func (c *copies) Fail(err error) {
	self := c.server.site.Node
	lastCopy := func(p scheduler.Partition) bool { return p.Primary.Node == self.ID && len(p.Backups) == 0 }
	spare := self.Config.Role == config.Server && !slices.ContainsFunc(c.server.site.Map(c.id).Partitions, lastCopy)
	if c.epoch.group == nil || spare && status.CodeOf(err) == status.Resource {
		self.Stop(err)
	} else {
		c.fail(err)
	}
}

// fail ends the group on this loop, in this epoch and every later one.
func (c *copies) fail(cause error) {
	if c.failure != nil {
		return
	}
	c.failure = failureOn(c.server.site, cause)
	if g := c.epoch.group; g != nil {
		g.announceFailure(c.failure)
		c.server.site.Loop.Defer(c.epoch.advance)
	}
}

func (c *copies) storedBytes() (bytes int) {
	for _, p := range c.partitions {
		bytes += p.published.Bytes()
		for _, part := range p.parts {
			bytes += part.Bytes()
		}
	}
	return bytes
}

// fingerprint hashes all that a learner would be sent of a partition.
func (c *copies) fingerprint(number int) uint64 {
	hash := fnv.New64a()
	for _, object := range c.Objects(number) {
		head, body, _, _ := c.Snapshot(number, object)
		_, _ = hash.Write(binary.LittleEndian.AppendUint64(head.Meta, object))
		for _, held := range head.Payload {
			_, _ = hash.Write(held.Data)
			held.Release()
		}
		for body != nil {
			meta, data, _ := body.Next()
			if meta == nil {
				body.Close()
				break
			}
			_, _ = hash.Write(meta)
			if data != nil {
				_, _ = hash.Write(data.Data)
				data.Release()
			}
		}
	}
	return hash.Sum64()
}

func (c *copies) free() {
	c.epoch.end()
	c.log.Close()
	for number := range c.partitions {
		c.Discard(number)
	}
}
