package protocol

import (
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/versions"
)

// Messages that publish a version. They are for partitions, and name no key. A Version is the ID in a versions.Head.
// Each may be sent again in a new epoch, and takes effect once.

// PutBlock adds a block to its sender's draft of a version. The reply is Done.
type PutBlock struct {
	Version     uint64
	Block       int
	Fingerprint versions.Fingerprint
	Digest      versions.Digest
	Data        []byte
}

func (m *PutBlock) code(c *codec) {
	number(c, &m.Version)
	number(c, &m.Block)
	c.hash(m.Fingerprint[:])
	c.hash(m.Digest[:])
	c.data(&m.Data)
}

func (c *codec) hash(value []byte) {
	coded := value
	c.bytes(&coded)
	if len(coded) != len(value) {
		c.check(wire.Malformed("a hash has %d bytes, not %d", len(coded), len(value)))
	}
	if c.reading {
		copy(value, coded)
	}
}

// Publish has DirectoryPartition number a version, all of whose blocks have been put. The reply is Numbered.
type Publish struct {
	Head versions.Head
	// Partitions hold its blocks in turn.
	Partitions []int
}

func (m *Publish) code(c *codec) {
	number(c, &m.Head.Number)
	number(c, &m.Head.ID)
	number(c, &m.Head.Bytes)
	number(c, &m.Head.ManifestBytes)
	c.inPayload(func(c *codec) { list(c, &m.Partitions, number[int]) })
}

// Numbered gives a version's number, or 0 if its draft is to be dropped. The publisher passes it on to every partition
// that holds versions, and the reply to that is Done.
type Numbered struct {
	Version uint64
	Number  int64
}

func (m *Numbered) code(c *codec) {
	number(c, &m.Version)
	number(c, &m.Number)
}

// Orphaned, from a partition that holds a draft of a departed publisher, asks DirectoryPartition for its Fate.
// From then on that session can publish nothing.
type Orphaned struct {
	Version   uint64
	Publisher Session
	Partition int
}

func (m *Orphaned) code(c *codec) {
	number(c, &m.Version)
	c.session(&m.Publisher)
	number(c, &m.Partition)
}

// Fate is the Numbered that a departed publisher did not pass on.
type Fate struct{ Numbered }
