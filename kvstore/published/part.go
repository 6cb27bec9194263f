// Package published holds one partition's share of a store's versions. It is pure: it does no I/O, takes no lock and reads no clock.
//
// A publisher puts blocks into a draft on each part. The part in protocol.DirectoryPartition then numbers the version,
// which is the moment at which it exists, and the other parts are told afterwards.
//
// Its invariants:
//   - Only Apply changes what a snapshot holds. It needs no buffer beyond the record's, and a repeated record changes nothing.
//   - A draft is dropped only on the word of its publisher, or of the part that numbers versions. Readers may read it meanwhile.
//   - A part holds KeptVersions, MostPinned more, and a draft for each publisher. No piece is ever written over.
package published

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/versions"
)

// KeptVersions are the newest and the one before.
const KeptVersions = 2

// Part is one copy of one partition's share.
type Part struct {
	pieces pieceSet
	// kept is newest first, and drafts are in the order in which they began.
	kept, drafts []*version
	pins         []*Pin

	// Only the part that numbers versions has these. marks are by member.
	latest protocol.Publish
	marks  map[int]mark
}

// version is a part's blocks of one version, by their index in it.
type version struct {
	protocol.Numbered
	publisher protocol.Session
	blocks    map[int]*Block
}

// mark is the last version of a member's latest process. closed is set once that may publish no more.
type mark struct {
	protocol.Numbered
	incarnation int
	closed      bool
}

// New makes an empty part.
func New() *Part {
	return &Part{pieces: pieceSet{byDigest: map[versions.Digest]*piece{}}, marks: map[int]mark{}}
}

// Record is one change to a part.
type Record struct {
	Meta    []byte
	Payload []*buffer.Buffer
}

// Release drops the record's buffers.
func (r Record) Release() {
	for _, memory := range r.Payload {
		memory.Release()
	}
}

// RecordOf takes a Publish, a Numbered or an Orphaned.
func RecordOf(sender protocol.Session, message protocol.Message) Record {
	return Record{Meta: protocol.Append(appendSession(nil, sender), message)}
}

// RecordOfBlock copies a block, unless the newest version has it, and takes its delta from that version's.
// Its only error is a lack of memory. scratch must have room for half a block.
func (p *Part) RecordOfBlock(sender protocol.Session, put protocol.PutBlock, pool *buffer.Pool, scratch []byte) (Record, error) {
	data, base := put.Data, p.base(put.Block)
	put.Data = nil
	record := RecordOf(sender, &put)
	if base != nil && base.whole.Digest == put.Digest && bytes.Equal(base.whole.memory.Data, data) {
		record.Payload = append(record.Payload, base.whole.memory.Retain())
		return record, nil
	}
	whole, err := pool.Copy(data)
	if err != nil {
		return Record{}, err
	}
	record.Payload = append(record.Payload, whole)
	if base == nil || base.whole.Bytes != len(data) || differMuch(base.whole.memory.Data, data) {
		return record, nil
	}
	changes, small := versions.Diff(scratch[:0], base.whole.memory.Data, data, len(data)/2)
	if !small || len(changes) == 0 {
		return record, nil
	}
	memory, err := pool.Copy(changes)
	if err != nil {
		record.Release()
		return Record{}, err
	}
	digest := versions.DigestOf(changes)
	return Record{wire.Fields(record.Meta).Bytes(base.fingerprint[:]).Bytes(digest[:]), append(record.Payload, memory)}, nil
}

// base is the newest version's block, or nil.
func (p *Part) base(block int) *Block {
	if len(p.kept) == 0 {
		return nil
	}
	return p.kept[0].blocks[block]
}

// Apply takes a record, which is lent. An error means that it is malformed.
func (p *Part) Apply(record Record) error {
	reader := wire.Read(record.Meta)
	sender := readSession(&reader)
	message, err := protocol.Read[protocol.Message](&reader)
	if err != nil {
		return err
	}
	switch message := message.(type) {
	case *protocol.PutBlock:
		return p.put(sender, message, &reader, record.Payload)
	case *protocol.Publish:
		p.number(sender, message)
	case *protocol.Numbered:
		p.settle(*message)
	case *protocol.Orphaned:
		if member, incarnation := message.Publisher.Member, message.Publisher.Incarnation; p.marks[member].incarnation <= incarnation {
			p.marks[member] = mark{incarnation: incarnation, closed: true}
		}
	default:
		return wire.Malformed("a record about versions is of type %T", message)
	}
	return nil
}

func (p *Part) put(sender protocol.Session, put *protocol.PutBlock, rest *wire.Reader, payload []*buffer.Buffer) error {
	var from versions.Fingerprint
	var digest versions.Digest
	if len(payload) > 1 {
		copy(from[:], rest.Bytes())
		copy(digest[:], rest.Bytes())
	}
	if len(payload) == 0 || rest.Err() != nil {
		return wire.Malformed("the record of a block is cut short")
	}
	draft := find(p.drafts, put.Version)
	if draft == nil {
		draft = &version{protocol.Numbered{Version: put.Version}, sender, map[int]*Block{}}
		p.drafts = append(p.drafts, draft)
	}
	if draft.blocks[put.Block] != nil {
		return nil
	}
	// Another version may have become the newest since the record was made.
	block, base := &Block{fingerprint: put.Fingerprint, whole: p.pieces.intern(put.Digest, payload[0])}, p.base(put.Block)
	switch {
	case base != nil && base.whole == block.whole:
		block = base
	case len(payload) > 1:
		var earlier []delta
		if base != nil && base.fingerprint == from {
			earlier = base.history
		}
		block.history = extended(earlier, delta{from, p.pieces.intern(digest, payload[1])}, block.whole.Bytes)
	}
	draft.blocks[put.Block] = p.pieces.hold(block)
	return nil
}

func (p *Part) number(sender protocol.Session, publish *protocol.Publish) {
	last := p.marks[sender.Member]
	if last.incarnation > sender.Incarnation || last.incarnation == sender.Incarnation && (last.closed || last.Version == publish.Head.ID) {
		return
	}
	publish.Head.Number = p.latest.Head.Number + 1
	p.latest = *publish
	p.marks[sender.Member] = mark{Numbered: protocol.Numbered{Version: publish.Head.ID, Number: publish.Head.Number}, incarnation: sender.Incarnation}
}

// settle ends a draft. A version with no block here takes its place too, so that larger ones before it are freed.
func (p *Part) settle(fate protocol.Numbered) {
	settled := find(p.drafts, fate.Version)
	p.drafts = slices.DeleteFunc(p.drafts, func(draft *version) bool { return draft == settled })
	if fate.Number == 0 || find(p.kept, fate.Version) != nil {
		p.freeIfUnused(settled)
		return
	}
	settled = cmp.Or(settled, new(version))
	settled.Numbered = fate
	p.kept = append(p.kept, settled)
	slices.SortFunc(p.kept, func(a, b *version) int { return cmp.Compare(b.Number, a.Number) })
	if len(p.kept) > KeptVersions {
		oldest := p.kept[KeptVersions]
		p.kept = slices.Delete(p.kept, KeptVersions, len(p.kept))
		p.freeIfUnused(oldest)
	}
}

func find(among []*version, id uint64) *version {
	if at := slices.IndexFunc(among, func(v *version) bool { return v.Version == id }); at >= 0 {
		return among[at]
	}
	return nil
}

// freeIfUnused does nothing for nil.
func (p *Part) freeIfUnused(v *version) {
	if v == nil || p.held(v.Version) == v {
		return
	}
	for _, block := range v.blocks {
		p.pieces.release(block)
	}
	v.blocks = nil
}

func (p *Part) held(id uint64) *version {
	if pin := p.pinOf(id); pin != nil {
		return pin.version
	}
	return cmp.Or(find(p.kept, id), find(p.drafts, id))
}

// NumberOf is for the part that numbers versions. It gives 0 unless the version is the newest, or the member's last.
func (p *Part) NumberOf(member int, id uint64) protocol.Numbered {
	switch last := p.marks[member]; id {
	case p.latest.Head.ID:
		return protocol.Numbered{Version: id, Number: p.latest.Head.Number}
	case last.Version:
		return last.Numbered
	}
	return protocol.Numbered{Version: id}
}

// Latest is for the part that numbers versions. Nothing writes over what it returns.
func (p *Part) Latest() reads.Found {
	return reads.Found{Head: p.latest.Head, Partitions: p.latest.Partitions}
}

// Drafts lists the versions whose fate the part has yet to hear, with their publishers.
func (p *Part) Drafts() (all []protocol.Orphaned) {
	for _, draft := range p.drafts {
		all = append(all, protocol.Orphaned{Version: draft.Version, Publisher: draft.publisher})
	}
	return all
}

// Blocks finds some of a version's blocks, and gives nil for those of other parts. held is false if the version is gone.
func (p *Part) Blocks(id uint64, wanted []reads.Held) (blocks []*Block, held bool) {
	v := p.held(id)
	if v == nil {
		return nil, false
	}
	blocks = make([]*Block, len(wanted))
	for i := range wanted {
		blocks[i] = v.blocks[wanted[i].Block]
	}
	return blocks, true
}

// Piece is nil if no version here has it. It lasts until the part next changes.
func (p *Part) Piece(digest versions.Digest) []byte {
	if found := p.pieces.byDigest[digest]; found != nil {
		return found.memory.Data
	}
	return nil
}

// Bytes is the size of all blocks and deltas, those of drafts and pinned versions included.
func (p *Part) Bytes() int { return p.pieces.bytes }

// Free gives back all memory, and ends every pin.
func (p *Part) Free() {
	for _, held := range p.pieces.byDigest {
		held.memory.Release()
	}
	*p = *New()
}
