package shard

import (
	"cmp"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// Workspace is what the parts of one store on one loop need to apply updates.
type Workspace struct {
	Pool *buffer.Pool
	// Trace may be nil. Nothing depends on what it records.
	Trace *trace.Recorder
	// Disk may be nil if no table has MaxMemory. Nothing depends on when its transfers end.
	Disk table.Disk

	optimizers cache[optim.Settings]
	codecs     cache[compress.Settings]
	rowSum     storage.RowSum
	// idLists are those of answered pulls of rows. Making new ones would keep the garbage collector running.
	idLists fifo.Spares[[]int64]
}

// NewWorkspace has no Trace.
func NewWorkspace(pool *buffer.Pool) *Workspace {
	return &Workspace{Pool: pool, optimizers: cache[optim.Settings]{}, codecs: cache[compress.Settings]{}}
}

func (w *Workspace) takeIDList() []int64 { return (*w.idLists.Take())[:0] }

// giveIDList keeps at most 4 MiB.
func (w *Workspace) giveIDList(ids []int64) {
	const mostLists, mostIDs = 64, 8192
	if cap(ids) > 0 && cap(ids) <= mostIDs {
		w.idLists.Give(new(ids), mostLists)
	}
}

// cache remembers recent settings, which every push repeats.
type cache[T any] map[string]*T

func (c cache[T]) get(encoded []byte, decode func([]byte) (*T, error)) (*T, error) {
	const mostCached = 1024
	if known := c[string(encoded)]; known != nil || len(encoded) == 0 {
		return known, nil
	}
	settings, err := decode(encoded)
	if err == nil {
		if len(c) >= mostCached {
			clear(c)
		}
		c[string(encoded)] = settings
	}
	return settings, err
}

// rule is a protocol.Rule, decoded. Its optimizer and codec are nil for none.
type rule struct {
	optimizer         *optim.Settings
	codec             *compress.Settings
	nonce             uint64
	op                reduce.Op
	barriers, changes uint64
}

func (w *Workspace) decode(given *protocol.Rule, key *protocol.Layout) (rule, error) {
	optimizer, optimizerErr := w.optimizers.get(given.Optimizer, optim.Decode)
	codec, codecErr := w.codecs.get(given.Codec, compress.Decode)
	dtype := key.Spec.DType
	if optimizer != nil && (!dtype.IsFloat() || optim.RowWise(optimizer.Class()) && !key.HasRows()) ||
		codec != nil && dtype.Accumulator() != tensor.Float32 ||
		given.Op != reduce.Sum && (!key.IsReduction() || reduce.Check(given.Op, dtype) != nil) {
		return rule{}, wire.Malformed("a push of key %s, which holds %v, has a rule that does not suit it", key.Name, dtype)
	}
	return rule{optimizer, codec, given.Nonce, given.Op, given.Barriers, given.Changes}, cmp.Or(optimizerErr, codecErr)
}

func (r *rule) encode() protocol.Rule {
	encoded := protocol.Rule{Codec: r.codec.Encoded(), Nonce: r.nonce, Op: r.op, Barriers: r.barriers, Changes: r.changes}
	if r.optimizer != nil {
		encoded.Optimizer = r.optimizer.Encoded()
	}
	return encoded
}

// contents are a part's place in its key, and its values.
type contents struct {
	layout *protocol.Layout
	index  int // of part, in the layout
	part   placement.Part
	// storage is whichever of dense and table is not nil.
	storage storage.Part
	dense   *storage.Dense
	table   *storage.Table
}

func newContents(w *Workspace, layout *protocol.Layout, index int) contents {
	c := contents{layout: layout, index: index, part: layout.Parts[index]}
	if layout.Table != nil {
		c.table = storage.NewTable(w.Pool, w.Disk, layout)
		c.storage = c.table
	} else {
		c.dense = storage.NewDense(w.Pool, layout, c.part)
		c.storage = c.dense
	}
	return c
}

// Layout is that of the part's key.
func (c *contents) Layout() *protocol.Layout { return c.layout }

// Bytes is the size of the stored values.
func (c *contents) Bytes() int { return c.storage.Bytes() }

// View is the snapshot that the part holds for a save under the given mark, or nil.
func (c *contents) View(mark uint64) storage.View { return c.storage.View(mark) }

// updateChunk takes the gradient, and ends the span.
func (c *contents) updateChunk(chunk int, gradient *buffer.Buffer, given *rule, how storage.Rule, span *trace.Span) (err error) {
	span.Chunk(c.part.First + chunk).Bytes(len(gradient.Data))
	if codec := given.codec; codec != nil && codec.Returns() && how.Optimizer == nil && !how.Adds {
		span.Enter(trace.Encode)
		err = c.dense.Compress(chunk, gradient, codec, given.nonce)
	} else {
		err = c.dense.Update(chunk, gradient, how)
	}
	span.End(err)
	return err
}

// updateRows ends the span.
func (c *contents) updateRows(sum *storage.RowSum, how storage.Rule, span *trace.Span) error {
	defer sum.Shrink()
	defer span.Bytes(sum.Bytes()).End(nil)
	return c.storage.UpdateRows(sum, how)
}
