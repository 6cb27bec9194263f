package published

import (
	"encoding/binary"
	"math/bits"
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/versions"
)

// piece is the data of a block or a delta. Equal ones are stored once.
type piece struct {
	reads.Piece
	memory  *buffer.Buffer
	holders int
}

// pieceSet has those of one part, by digest.
type pieceSet struct {
	byDigest map[versions.Digest]*piece
	bytes    int
}

// intern returns the piece with a digest. If there is none yet it retains memory for one, which a block must then hold.
func (p *pieceSet) intern(digest versions.Digest, memory *buffer.Buffer) *piece {
	if p.byDigest[digest] == nil {
		p.byDigest[digest] = &piece{Piece: reads.Piece{Digest: digest, Bytes: len(memory.Data)}, memory: memory.Retain()}
		p.bytes += len(memory.Data)
	}
	return p.byDigest[digest]
}

func (p *pieceSet) hold(b *Block) *Block {
	b.eachPiece(func(held *piece) { held.holders++ })
	return b
}

func (p *pieceSet) release(b *Block) {
	b.eachPiece(func(held *piece) {
		held.holders--
		if held.holders == 0 {
			delete(p.byDigest, held.Digest)
			p.bytes -= held.Bytes
			held.memory.Release()
		}
	})
}

// Block is one content of a block, with the ways to reach it. It never changes, so Recipe needs no lock.
type Block struct {
	fingerprint versions.Fingerprint
	whole       *piece
	// history is oldest first, and takes at most half of the block's bytes. Each delta leads to the next one's start, and the last to this content.
	history []delta
}

type delta struct {
	from versions.Fingerprint
	*piece
}

func (b *Block) eachPiece(visit func(*piece)) {
	visit(b.whole)
	for _, step := range b.history {
		visit(step.piece)
	}
}

// Recipe is the shortest way to the block from a content that a reader holds.
func (b *Block) Recipe(held versions.Fingerprint) reads.Recipe {
	recipe := reads.Recipe{Result: b.fingerprint}
	if held == b.fingerprint {
		return recipe
	}
	for first, step := range slices.Backward(b.history) {
		if step.from == held {
			for _, step := range b.history[first:] {
				recipe.Pieces = append(recipe.Pieces, step.Piece)
			}
			recipe.Deltas = true
			return recipe
		}
	}
	recipe.Pieces = []reads.Piece{b.whole.Piece}
	return recipe
}

// extended is a history with one more delta, and without the oldest ones that are past the bounds.
func extended(history []delta, next delta, blockBytes int) []delta {
	first, bytes := len(history), next.Bytes
	for first > 0 && len(history)-first+1 < reads.MostDeltas && bytes+history[first-1].Bytes <= blockBytes/2 {
		first--
		bytes += history[first].Bytes
	}
	return slices.Concat(history[first:], []delta{next})
}

// differMuch guesses from a sample whether a delta would be past its limit. Diff takes far longer to find that out,
// and it is the usual case for weights of 32 bits.
func differMuch(before, after []byte) bool {
	const samples, word, lowBits = 128, 8, 0x0101010101010101
	stride := len(after) / samples
	if stride < word {
		return false
	}
	changed := 0
	for i := range samples {
		at := i*stride + i*i*word%(stride-word+1) // uneven, so that rows of one width do not fool it
		differences := binary.LittleEndian.Uint64(before[at:]) ^ binary.LittleEndian.Uint64(after[at:])
		differences |= differences >> 4
		differences |= differences >> 2
		changed += bits.OnesCount64((differences | differences>>1) & lowBits)
	}
	return changed > samples*word*7/16
}
