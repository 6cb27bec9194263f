// Package versions is the form of a published version, and is pure: its arrays, their blocks, and the deltas between blocks.
//
// A version is its arrays end to end, in the order of their names, cut into blocks. Further blocks hold its manifest.
// A piece is what travels: a whole block, or a delta that turns one content of a block into another.
package versions

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"

	"github.com/zeebo/xxh3"
)

// BlockBytes is the size of a block. The last of the arrays', and the last of the manifest's, may be shorter.
const BlockBytes = 256 << 10

// Blocks counts the blocks that so many bytes take.
func Blocks(bytes int64) int { return int((bytes + BlockBytes - 1) / BlockBytes) }

// Fingerprint tells what a block holds. It is quick enough to take of a whole model at every fetch, but could be forged.
type Fingerprint [16]byte

// FingerprintOf hashes data with XXH3.
func FingerprintOf(data []byte) Fingerprint { return xxh3.Hash128(data).Bytes() }

// Digest names a piece, and proves it to a reader that got it from another reader.
type Digest [sha256.Size]byte

// DigestOf hashes a piece.
func DigestOf(piece []byte) Digest { return sha256.Sum256(piece) }

// MarshalText implements encoding.TextMarshaler.
func (f Fingerprint) MarshalText() ([]byte, error) {
	return base64.RawStdEncoding.AppendEncode(nil, f[:]), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (f *Fingerprint) UnmarshalText(text []byte) error { return decodeHash(f[:], text) }

// MarshalText implements encoding.TextMarshaler.
func (d Digest) MarshalText() ([]byte, error) {
	return base64.RawStdEncoding.AppendEncode(nil, d[:]), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Digest) UnmarshalText(text []byte) error { return decodeHash(d[:], text) }

func decodeHash(hash, text []byte) error {
	if len(text) != base64.RawStdEncoding.EncodedLen(len(hash)) {
		return fmt.Errorf("a hash of %d bytes is written with %d characters", len(hash), len(text))
	}
	_, err := base64.RawStdEncoding.Decode(hash, text)
	return err
}

// Head says what a version consists of.
type Head struct {
	// Number counts a store's versions from 1.
	Number int64
	// ID is drawn before the version has a number, and is what its parts know it by.
	ID uint64
	// Bytes is the size of the arrays, and ManifestBytes that of the encoded manifest.
	Bytes, ManifestBytes int64
}

// ArrayBlocks counts the blocks of the arrays, and so is the index of the manifest's first.
func (h Head) ArrayBlocks() int { return Blocks(h.Bytes) }

// Blocks counts them all.
func (h Head) Blocks() int { return h.ArrayBlocks() + Blocks(h.ManifestBytes) }

// BlockSize is the size of one block.
func (h Head) BlockSize(block int) int {
	if block < h.ArrayBlocks() {
		return int(min(h.Bytes-int64(block)*BlockBytes, BlockBytes))
	}
	return int(min(h.ManifestBytes-int64(block-h.ArrayBlocks())*BlockBytes, BlockBytes))
}

// Fingerprinter takes a fingerprint piece by piece. The zero value is ready.
type Fingerprinter struct{ hash xxh3.Hasher }

// Add takes the next bytes.
func (f *Fingerprinter) Add(data []byte) { _, _ = f.hash.Write(data) }

// Sum is FingerprintOf all that was added.
func (f *Fingerprinter) Sum() Fingerprint { return f.hash.Sum128().Bytes() }
