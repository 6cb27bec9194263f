// Package relay passes the pieces of a version from one reader to another, so that the servers send about one copy.
//
// Its invariants:
//   - A leader gives only from a bounded cache of its own, and never waits for a follower.
//   - A follower trusts nothing that a leader says. It has the digests from the servers, which also have every piece.
//   - A leader answers within Heartbeat, so that a follower can tell one that waits from one that is frozen.
package relay

import (
	"math/rand/v2"
	"sync"

	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/versions"
)

// CacheBytes bounds the pieces that a reader keeps for others, apart from what keeping each costs: entryBytes, up to as much again.
const CacheBytes = 64 << 20

const entryBytes = 256

// Offer is what one fetch has for its followers, and will have. It is safe for concurrent use.
type Offer struct {
	// ID tells it from the reader's other offers.
	ID uint64

	mutex  sync.Mutex
	pieces map[versions.Digest][]byte
	// kept is oldest first.
	kept      []keptPiece
	keptBytes int
	evicted   bool
	// settled is set for each block of which no more pieces will come.
	settled []bool
	// first is the block where the fetch begins, or negative until that is known.
	first     int
	starved   bool
	withdrawn bool
	// changed is nil unless somebody waits.
	changed chan struct{}
}

type keptPiece struct {
	reads.Wanted
	bytes int
}

func newOffer(blocks int) *Offer {
	return &Offer{ID: rand.Uint64(), pieces: map[versions.Digest][]byte{}, settled: make([]bool, blocks), first: -1}
}

func (o *Offer) change(apply func()) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if !o.withdrawn {
		apply()
	}
	if o.changed != nil {
		close(o.changed)
		o.changed = nil
	}
}

// Start says at which block the fetch begins to go round.
func (o *Offer) Start(block int) { o.change(func() { o.first = block }) }

// Add keeps a piece, which must not change any more, in place of the oldest.
func (o *Offer) Add(name reads.Wanted, piece []byte) {
	o.change(func() {
		o.pieces[name.Digest] = piece
		o.kept = append(o.kept, keptPiece{name, max(len(piece), entryBytes)})
		o.keptBytes += max(len(piece), entryBytes)
		for ; o.keptBytes > CacheBytes; o.kept = o.kept[1:] {
			delete(o.pieces, o.kept[0].Digest) // If it was added twice, a follower may ask a server for it needlessly.
			o.keptBytes -= o.kept[0].bytes
			o.evicted = true
		}
	})
}

// Settle says that no more pieces of these blocks will be added.
func (o *Offer) Settle(blocks ...int) {
	o.change(func() {
		for _, block := range blocks {
			o.settled[block] = true
		}
	})
}

// SetStarved says whether the fetch is held up by a leader that is itself waiting for pieces, and not by this reader's link.
func (o *Offer) SetStarved(starved bool) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	o.starved = starved
}

// HasAll reports whether every piece that was added is still kept.
func (o *Offer) HasAll() bool {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	return !o.evicted
}

func (o *Offer) withdraw() {
	o.change(func() { o.withdrawn, o.pieces, o.kept, o.settled = true, nil, nil, nil })
}

// watch runs look, and gives a channel that closes at the next change.
func (o *Offer) watch(look func()) (<-chan struct{}, error) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	if o.withdrawn {
		return nil, errWithdrawn
	}
	look()
	if o.changed == nil {
		o.changed = make(chan struct{})
	}
	return o.changed, nil
}

// entryPoint is where a new follower should begin, or negative if that is not yet known. It is as far back as leaves the
// follower half of the cache to fall behind by.
func (o *Offer) entryPoint() int {
	if o.keptBytes <= CacheBytes/2 {
		return o.first
	}
	at := len(o.kept) - 1
	for bytes := 0; bytes+o.kept[at].bytes < CacheBytes/2; at-- {
		bytes += o.kept[at].bytes
	}
	return o.kept[at].Block
}

// resolve answers for the leading wants whose fate is known, up to about a block's bytes.
func (o *Offer) resolve(wants []reads.Wanted) (had []bool, data [][]byte) {
	bytes := 0
	for _, wanted := range wants {
		piece, kept := o.pieces[wanted.Digest]
		coming := !kept && wanted.Block >= 0 && wanted.Block < len(o.settled) && !o.settled[wanted.Block]
		if coming || bytes >= versions.BlockBytes {
			break
		}
		had = append(had, kept)
		if kept {
			data = append(data, piece)
			bytes += len(piece)
		}
	}
	return had, data
}
