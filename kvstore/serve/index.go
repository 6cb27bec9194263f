package serve

import (
	"context"
	"hash/maphash"
	"math/bits"
	"slices"
	"sync/atomic"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/storage/scratch"
)

const (
	// bucketIDs is the mean size of a bucket, which a lookup reads whole.
	bucketIDs = 8
	// stripeBuckets are sorted together in memory, so that building an index on disk writes only a few places at a time.
	stripeBuckets = 1 << 16
	readIDs       = 1 << 16
)

// What index.find gives in place of a row.
const (
	removed     = -1
	unmentioned = -2
)

// index finds the ids of one save of one key. It never changes, and saves that build on that one share it.
type index struct {
	seed maphash.Seed
	// Bucket b has the pairs of an id and its row from starts[b] up to starts[b+1].
	starts, pairs []int64
	mapped        []byte // nil if it is in the heap
	sharers       atomic.Int32
}

// idLists are the ids of a save's rows, in their order, and those that it removed.
type idLists struct{ rows, removed checkpoint.Region }

func (l idLists) count() int { return int(l.rows.Bytes+l.removed.Bytes) / 8 }

func (l idLists) indexWords() int { return l.count()/bucketIDs + 2 + 2*l.count() }

func (l idLists) each(ctx context.Context, visit func(id, row int64)) error {
	batch := make([]int64, min(l.count(), readIDs))
	for _, list := range []checkpoint.Region{l.rows, l.removed} {
		for first := int64(0); first < list.Bytes/8; first += readIDs {
			ids := batch[:min(list.Bytes/8-first, readIDs)]
			if err := list.ReadAt(tensor.BytesOf(ids), 8*first); err != nil {
				return err
			}
			for i, id := range ids {
				if list == l.rows {
					visit(id, first+int64(i))
				} else {
					visit(id, removed)
				}
			}
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
		}
	}
	return nil
}

// newIndex keeps it in a file of folder, unless that is empty.
func newIndex(ctx context.Context, ids idLists, folder string) (_ *index, err error) {
	x := &index{seed: maphash.MakeSeed()}
	var words []int64
	if folder == "" {
		words = make([]int64, ids.indexWords())
	} else {
		if x.mapped, err = scratch.Map(folder, 8*ids.indexWords()); err != nil {
			return nil, err
		}
		words = tensor.View[int64](x.mapped)
	}
	x.pairs, x.starts = words[:2*ids.count()], words[2*ids.count():]
	if err := x.fill(ctx, ids); err != nil {
		x.release()
		return nil, err
	}
	return x, nil
}

func (x *index) bucket(id int64) int {
	bucket, _ := bits.Mul64(maphash.Comparable(x.seed, id), uint64(len(x.starts)-1))
	return int(bucket)
}

// fill is a counting sort in two steps: into stripes, and then each stripe into its buckets.
func (x *index) fill(ctx context.Context, ids idLists) error {
	if err := ids.each(ctx, func(id, _ int64) { x.starts[x.bucket(id)+1]++ }); err != nil {
		return err
	}
	buckets := len(x.starts) - 1
	var next []int64
	for bucket := range buckets {
		x.starts[bucket+1] += x.starts[bucket]
		if bucket%stripeBuckets == 0 {
			next = append(next, x.starts[bucket])
		}
	}
	put := func(at *int64, id, row int64) {
		x.pairs[2**at], x.pairs[2**at+1] = id, row
		*at++
	}
	if err := ids.each(ctx, func(id, row int64) { put(&next[x.bucket(id)/stripeBuckets], id, row) }); err != nil {
		return err
	}
	var unsorted []int64
	for first := 0; first < buckets && ctx.Err() == nil; first += stripeBuckets {
		end := min(first+stripeBuckets, buckets)
		next = append(next[:0], x.starts[first:end]...)
		unsorted = append(unsorted[:0], x.pairs[2*x.starts[first]:2*x.starts[end]]...)
		for pair := range slices.Chunk(unsorted, 2) {
			put(&next[x.bucket(pair[0])-first], pair[0], pair[1])
		}
	}
	return context.Cause(ctx)
}

// find gives an id's row. One that was removed and then added again has its new row.
func (x *index) find(id int64) (row int64) {
	row = unmentioned
	bucket := x.bucket(id)
	for at := x.starts[bucket]; at < x.starts[bucket+1]; at++ {
		if x.pairs[2*at] == id {
			row = max(row, x.pairs[2*at+1])
		}
	}
	return row
}

func (x *index) release() {
	if x.sharers.Add(-1) < 0 && x.mapped != nil {
		buffer.Unmap(x.mapped)
	}
}
