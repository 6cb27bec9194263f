package published

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/pieces"
	"github.com/gradwire/gradwire/kvstore/versions"
)

// Snapshot is a part as it was at one moment. It gives each piece once, ahead of the first block that has it.
// It holds a reference to each piece until that has gone, so at most what the part held when it was opened.
type Snapshot struct {
	steps []step
	next  int
	meta  wire.Fields
}

// step is a piece, or else a block of the version at a position in the snapshot's head.
type step struct {
	piece          *piece
	block          *Block
	version, index int
}

func appendSession(fields wire.Fields, session protocol.Session) wire.Fields {
	return fields.Int(session.Member).Int(session.Incarnation)
}

func readSession(reader *wire.Reader) protocol.Session {
	return protocol.Session{Member: reader.Int(math.MaxInt), Incarnation: reader.Int(math.MaxInt)}
}

func appendNumbered(fields wire.Fields, of protocol.Numbered) wire.Fields {
	return fields.Int(int(of.Version)).Int(int(of.Number))
}

func readNumbered(reader *wire.Reader) protocol.Numbered {
	return protocol.Numbered{Version: uint64(reader.Int(math.MaxInt)), Number: int64(reader.Int(math.MaxInt))}
}

// Snapshot copies no data. Copies that have applied the same records give the same bytes.
func (p *Part) Snapshot() (head []byte, body *Snapshot) {
	fields := protocol.Append(nil, &p.latest).Int(len(p.marks))
	for _, member := range slices.Sorted(maps.Keys(p.marks)) {
		last := p.marks[member]
		fields = appendNumbered(fields.Int(member).Int(last.incarnation).Bool(last.closed), last.Numbered)
	}
	body = new(Snapshot)
	listed := map[*piece]bool{}
	for position, v := range slices.Concat(p.kept, p.drafts) {
		fields = appendSession(appendNumbered(fields, v.Numbered), v.publisher).Int(len(v.blocks))
		for _, index := range slices.Sorted(maps.Keys(v.blocks)) {
			v.blocks[index].eachPiece(func(held *piece) {
				if !listed[held] {
					listed[held] = true
					held.memory.Retain()
					body.steps = append(body.steps, step{piece: held})
				}
			})
			body.steps = append(body.steps, step{block: v.blocks[index], version: position, index: index})
		}
	}
	return fields, body
}

// Next implements replica.Snapshot.
func (s *Snapshot) Next() (meta []byte, data *buffer.Buffer, err error) {
	if s.next == len(s.steps) {
		return nil, nil, nil
	}
	next := s.steps[s.next]
	s.next++
	s.meta = s.meta[:0].Bool(next.piece != nil)
	if next.piece != nil {
		s.meta = s.meta.Bytes(next.piece.Digest[:])
		return s.meta, next.piece.memory, nil
	}
	s.meta = s.meta.Int(next.version).Int(next.index).Bytes(next.block.fingerprint[:]).Bytes(next.block.whole.Digest[:])
	for _, change := range next.block.history {
		s.meta = s.meta.Bytes(change.from[:]).Bytes(change.Digest[:])
	}
	return s.meta, nil, nil
}

// Copied implements replica.Snapshot. A change copies nothing.
func (*Snapshot) Copied() int { return 0 }

// Progress implements replica.Snapshot.
func (s *Snapshot) Progress() float64 { return float64(s.next) / float64(max(1, len(s.steps))) }

// Close implements replica.Snapshot.
func (s *Snapshot) Close() {
	for ; s.next < len(s.steps); s.next++ {
		if unsent := s.steps[s.next].piece; unsent != nil {
			unsent.memory.Release()
		}
	}
}

// Restorer takes what a Snapshot gave. Until Finish has succeeded, its part can only be freed.
type Restorer struct {
	part     *Part
	pool     *buffer.Pool
	versions []*version
	missing  int // blocks
}

// Restore is for an empty part.
func (p *Part) Restore(head []byte, pool *buffer.Pool) (*Restorer, error) {
	reader := wire.Read(head)
	latest, err := protocol.Read[*protocol.Publish](&reader)
	if err != nil {
		return nil, err
	}
	p.latest = *latest
	for range reader.Int(len(head)) {
		member := reader.Int(math.MaxInt)
		p.marks[member] = mark{incarnation: reader.Int(math.MaxInt), closed: reader.Bool(), Numbered: readNumbered(&reader)}
	}
	r := &Restorer{part: p, pool: pool}
	for len(reader.Rest()) > 0 && reader.Err() == nil {
		v := &version{readNumbered(&reader), readSession(&reader), map[int]*Block{}}
		r.missing += reader.Int(math.MaxInt32)
		r.versions = append(r.versions, v)
		if v.Number > 0 {
			p.kept = append(p.kept, v)
		} else {
			p.drafts = append(p.drafts, v)
		}
	}
	return r, reader.Err()
}

// Add implements replica.Restorer.
func (r *Restorer) Add(meta, data []byte) error {
	reader, stored := wire.Read(meta), &r.part.pieces
	readDigest := func() (digest versions.Digest) {
		copy(digest[:], reader.Bytes())
		return digest
	}
	if isPiece := reader.Bool(); isPiece {
		memory, err := r.pool.Copy(data)
		if err == nil {
			stored.intern(readDigest(), memory)
			memory.Release()
		}
		return cmp.Or(err, reader.Err())
	}
	position, index, block := reader.Int(math.MaxInt), reader.Int(math.MaxInt), new(Block)
	copy(block.fingerprint[:], reader.Bytes())
	block.whole = stored.byDigest[readDigest()]
	for len(reader.Rest()) > 0 && reader.Err() == nil {
		var change delta
		copy(change.from[:], reader.Bytes())
		change.piece = stored.byDigest[readDigest()]
		block.history = append(block.history, change)
	}
	sound := reader.Err() == nil && position < len(r.versions)
	block.eachPiece(func(held *piece) { sound = sound && held != nil })
	if !sound {
		return pieces.Damaged("a block names a version or a piece that it lacks")
	}
	r.versions[position].blocks[index] = stored.hold(block)
	r.missing--
	return nil
}

// Finish implements replica.Restorer.
func (r *Restorer) Finish() error {
	if r.missing != 0 {
		return pieces.Damaged("it is cut short")
	}
	return nil
}
