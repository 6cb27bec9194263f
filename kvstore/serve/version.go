package serve

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"sort"
	"strconv"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/versions"
)

// A block keeps its latest deltas, up to half of its own size. All of a version's share deltaBytes.
const deltaBytes = 256 << 20

// version is a save's dense keys as readers fetch them. Its blocks stay in the files.
type version struct {
	versions.Head
	// arrays are those that have bytes, and ends are where each ends in the version.
	arrays   []*key
	ends     []int64
	manifest []byte
	blocks   []block
}

type block struct {
	fingerprint versions.Fingerprint
	digest      versions.Digest
	deltas      []delta // oldest first, and the last leads to this version
}

type delta struct {
	from   versions.Fingerprint
	digest versions.Digest
	data   []byte
}

func arrayName(k *key) string {
	if k.Named {
		return k.Name
	}
	return strconv.FormatInt(k.Number, 10)
}

// newVersion reads all of the dense keys, and what has changed of them in previous, which may be nil.
func newVersion(ctx context.Context, of *save, previous *version) (*version, error) {
	v := &version{Head: versions.Head{Number: of.number, ID: rand.Uint64()}}
	manifest, err := v.lay(ctx, of)
	if err == nil {
		v.manifest, err = manifest.Encode()
	}
	if err != nil {
		return nil, err
	}
	v.ManifestBytes = int64(len(v.manifest))
	now, before, room := make([]byte, versions.BlockBytes), make([]byte, versions.BlockBytes), deltaBytes
	for index := range v.Blocks() {
		data := now[:v.BlockSize(index)]
		if err := cmp.Or(v.read(index, data), context.Cause(ctx)); err != nil {
			return nil, err
		}
		next := block{fingerprint: versions.FingerprintOf(data), digest: versions.DigestOf(data)}
		if previous != nil && index < previous.Blocks() {
			next.deltas = newest(previous.deltasTo(index, next.fingerprint, data, before), min(len(data)/2, room))
		}
		for _, kept := range next.deltas {
			room -= len(kept.data)
		}
		v.blocks = append(v.blocks, next)
	}
	return v, nil
}

func (v *version) lay(ctx context.Context, of *save) (manifest versions.Manifest, err error) {
	var dense []*key
	for i := range of.keys {
		if of.keys[i].Table == nil {
			dense = append(dense, &of.keys[i])
		}
	}
	slices.SortFunc(dense, func(a, b *key) int { return cmp.Compare(arrayName(a), arrayName(b)) })
	manifest, memory := versions.Manifest{}, make([]byte, versions.BlockBytes)
	for i, next := range dense {
		if i > 0 && arrayName(next) == arrayName(dense[i-1]) {
			return nil, status.Errorf(status.Argument, "the checkpoint's keys %s and %s would be fetched under one name; pull them instead",
				dense[i-1].Label(), next.Label())
		}
		entry := versions.Entry{
			Name: arrayName(next), Type: next.Spec.DType.String(), Shape: append([]int64{}, next.Spec.Shape...),
			Offset: v.Bytes, Bytes: int64(next.Spec.Bytes()),
		}
		var hash versions.Fingerprinter
		for at := int64(0); at < entry.Bytes; at += versions.BlockBytes {
			data := memory[:min(entry.Bytes-at, versions.BlockBytes)]
			if err := cmp.Or(next.readBytes(data, at), context.Cause(ctx)); err != nil {
				return nil, err
			}
			hash.Add(data)
		}
		entry.Fingerprint = hash.Sum()
		manifest = append(manifest, entry)
		if v.Bytes += entry.Bytes; entry.Bytes > 0 {
			v.arrays, v.ends = append(v.arrays, next), append(v.ends, v.Bytes)
		}
	}
	return manifest, nil
}

// deltasTo gives the deltas that lead to a block's next content. There are none if this version's files have gone.
func (v *version) deltasTo(index int, after versions.Fingerprint, data, memory []byte) []delta {
	own, before := v.blocks[index], memory[:v.BlockSize(index)]
	if own.fingerprint == after {
		return own.deltas
	}
	if v.read(index, before) != nil || versions.FingerprintOf(before) != own.fingerprint {
		return nil
	}
	changes, small := versions.Diff(nil, before, data, len(data)/2)
	if !small {
		return nil
	}
	return append(slices.Clip(own.deltas), delta{own.fingerprint, versions.DigestOf(changes), slices.Clone(changes)})
}

func newest(deltas []delta, bytes int) []delta {
	first := len(deltas)
	for first > max(len(deltas)-reads.MostDeltas, 0) && len(deltas[first-1].data) <= bytes {
		first--
		bytes -= len(deltas[first].data)
	}
	return slices.Clone(deltas[first:])
}

// read fills into, which has the block's size.
func (v *version) read(index int, into []byte) error {
	if index >= v.ArrayBlocks() {
		copy(into, v.manifest[(index-v.ArrayBlocks())*versions.BlockBytes:])
		return nil
	}
	at := int64(index) * versions.BlockBytes
	for i := sort.Search(len(v.ends), func(i int) bool { return v.ends[i] > at }); len(into) > 0; i++ {
		part := into[:min(v.ends[i]-at, int64(len(into)))]
		if err := v.arrays[i].readBytes(part, at-v.ends[i]+int64(v.arrays[i].Spec.Bytes())); err != nil {
			return err
		}
		into, at = into[len(part):], at+int64(len(part))
	}
	return nil
}

func (v *version) recipe(held reads.Held) reads.Recipe {
	own := v.blocks[held.Block]
	recipe := reads.Recipe{Result: own.fingerprint}
	if held.Fingerprint == own.fingerprint {
		return recipe
	}
	for first, earlier := range slices.Backward(own.deltas) {
		if earlier.from == held.Fingerprint {
			recipe.Deltas = true
			for _, next := range own.deltas[first:] {
				recipe.Pieces = append(recipe.Pieces, reads.Piece{Digest: next.digest, Bytes: len(next.data)})
			}
			return recipe
		}
	}
	recipe.Pieces = []reads.Piece{{Digest: own.digest, Bytes: v.BlockSize(held.Block)}}
	return recipe
}

// delta gives the piece if it is a delta, and otherwise nil.
func (v *version) delta(wanted reads.Wanted) []byte {
	for _, kept := range v.blocks[wanted.Block].deltas {
		if kept.digest == wanted.Digest {
			return kept.data
		}
	}
	return nil
}
