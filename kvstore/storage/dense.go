package storage

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/compress/feedback"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/pieces"
)

// Dense is a run of a dense key's chunks. Its methods count chunks from the first that it holds.
// Those that take a buffer take the caller's reference to it, also when they fail.
type Dense struct {
	pool   *buffer.Pool
	layout *protocol.Layout
	part   placement.Part
	dtype  tensor.DType
	chunks []chunk
	bytes  int
	rows   rowAccess

	snapshots []*denseSnapshot // that are open
	// journal has the rows that were written in place. Any other change of a value or of state makes it forget.
	journal pieces.Journal
	history history
	heldView
}

// NewDense makes a part that has yet to be filled.
func NewDense(pool *buffer.Pool, layout *protocol.Layout, part placement.Part) *Dense {
	return &Dense{pool: pool, layout: layout, part: part, dtype: layout.Spec.DType}
}

// ChunkBytes is the size of a chunk in the given type.
func (d *Dense) ChunkBytes(index int, dtype tensor.DType) int {
	return d.layout.Grid.Length(d.part.First+index) * dtype.Size()
}

func (d *Dense) slotBytes(index int, class string) int {
	width := d.layout.Width()
	return d.ChunkBytes(index, d.dtype.Accumulator()) * classWidth(class, width) / width
}

// Fill adds the next chunk. No data stands for zeros.
func (d *Dense) Fill(data []byte) error {
	value, err := d.pool.Get(d.ChunkBytes(len(d.chunks), d.dtype))
	if err != nil {
		return err
	}
	clear(value.Data[copy(value.Data, data):])
	d.chunks = append(d.chunks, chunk{value: value})
	d.bytes += len(value.Data)
	d.rows.index = nil
	return nil
}

// Bytes implements Part.
func (d *Dense) Bytes() int { return d.bytes }

// Free implements Part.
func (d *Dense) Free() {
	d.release(d.mark)
	for i := range d.chunks {
		d.chunks[i].free()
		d.changed(i)
	}
	for _, s := range d.snapshots {
		s.dense = nil
	}
	*d = Dense{}
}

// Read lends a chunk's value, for the caller to release. Unless the codec is nil, it is as that wrote it.
func (d *Dense) Read(index int) (*buffer.Buffer, *compress.Settings) {
	c := &d.chunks[index]
	d.rows.lend(protocol.ValuePlane)
	if c.encoded != nil {
		return c.encoded.Retain(), c.codec
	}
	return c.value.Retain(), nil
}

// Weights lends a chunk's value in the accumulator's type, for the caller to release.
func (d *Dense) Weights(index int) (*buffer.Buffer, error) {
	c := &d.chunks[index]
	switch {
	case !d.dtype.IsHalf():
		return c.value.Retain(), nil
	case c.master != nil:
		return c.master.Retain(), nil
	}
	wide, err := d.pool.Get(2 * len(c.value.Data))
	if err == nil {
		reduce.Widen(d.dtype, wide.Data, c.value.Data)
	}
	return wide, err
}

// Update applies a gradient of the accumulator's type, and writes the new weights over it.
func (d *Dense) Update(index int, gradient *buffer.Buffer, rule Rule) error {
	c := d.begin(index, optim.ClassOf(rule.Optimizer))
	c.feedback.Drop()
	if !rule.replaces() {
		if err := d.combine(index, gradient, rule); err != nil {
			gradient.Release()
			return err
		}
	}
	return d.install(index, gradient, !rule.replaces())
}

// Replace takes new weights of the accumulator's type from a server's program.
func (d *Dense) Replace(index int, weights *buffer.Buffer) error {
	d.begin(index, "").feedback.Drop()
	return d.install(index, weights, true)
}

// Compress makes the value exactly what the workers will decode, once codec has encoded sum.
func (d *Dense) Compress(index int, sum *buffer.Buffer, codec *compress.Settings, nonce uint64) error {
	c, grid := d.begin(index, ""), d.layout.Grid
	first, end := grid.Span(d.part.First + index)
	at := compress.Chunk{First: first, KeyElements: grid.Elements, Nonce: nonce, Sender: feedback.Server, Limit: feedback.Limit(d.dtype, 1)}
	var encoding feedback.Encoding
	defer encoding.Release()
	err := encoding.Prepare(d.pool, &c.feedback, codec, end-first, at)
	if err == nil {
		values := tensor.View[float32](sum.Data)
		if payload, encoded := encoding.Run(values); encoded {
			clear(values)
			err = codec.Add(values, payload)
		}
	}
	if err != nil {
		sum.Release()
		return err
	}
	c.encoded = encoding.Finish(&c.feedback)
	c.codec = codec
	return d.install(index, sum, false)
}

// begin readies a chunk for an update by an optimizer of the given class, or by none.
func (d *Dense) begin(index int, class string) *chunk {
	d.endRowRun()
	c := &d.chunks[index]
	c.adopt(class)
	swap(&c.encoded, nil)
	return c
}

// combine writes the new weights over the gradient: by the optimizer, or else by adding the old ones.
func (d *Dense) combine(index int, gradient *buffer.Buffer, rule Rule) error {
	weights, err := d.Weights(index)
	if err != nil {
		return err
	}
	defer weights.Release()
	if rule.Optimizer == nil {
		reduce.Accumulate(d.dtype.Accumulator(), gradient.Data, weights.Data)
		return nil
	}
	c := &d.chunks[index]
	c.steps++
	work := optim.Update{
		DType: d.dtype.Accumulator(), Weights: weights.Data, Gradient: gradient.Data,
		Width: d.layout.Width(), Step: c.steps, Contributors: max(1, rule.Contributors),
	}
	for slot := range c.state {
		if rule.Optimizer.Slots()&(1<<slot) == 0 {
			continue
		}
		if c.state[slot] == nil {
			c.state[slot], err = d.pool.Get(d.slotBytes(index, c.class))
			work.Fresh |= 1 << slot
		} else {
			err = d.pool.Unshare(&c.state[slot])
		}
		if err != nil {
			return err
		}
		work.State[slot] = c.state[slot].Data
	}
	rule.Optimizer.Apply(&work)
	return nil
}

// install makes weights the value. A 16-bit key keeps them as its master copy too, if a later update will build on them.
func (d *Dense) install(index int, weights *buffer.Buffer, keepsMaster bool) error {
	c := &d.chunks[index]
	defer d.changed(index)
	d.journal.Forget()
	if !d.dtype.IsHalf() {
		swap(&c.value, weights)
		return nil
	}
	defer weights.Release()
	narrowed, err := d.pool.Get(len(c.value.Data))
	if err != nil {
		return err
	}
	reduce.Narrow(d.dtype, narrowed.Data, weights.Data)
	swap(&c.value, narrowed)
	swap(&c.master, nil)
	if keepsMaster {
		c.master = weights.Retain()
	}
	return nil
}

// Serve implements Part.
func (d *Dense) Serve(request protocol.Message, reply Reply) error {
	d.endRowRun()
	switch request := request.(type) {
	case *protocol.Describe:
		reply(d.describe(), nil)
	case *protocol.HoldSnapshot:
		d.holdView(request)
	case *protocol.ReleaseSnapshot:
		d.release(request.Mark)
	case *protocol.Reset:
		d.journal.Forget()
		d.eachChunk(func(c *chunk) {
			c.adopt("")
			swap(&c.master, nil)
			c.class = request.State.Class
			c.steps = request.State.Steps
		})
	case *protocol.DropResiduals:
		d.eachChunk(func(c *chunk) { c.feedback.Drop() })
	case *protocol.UndoResiduals:
		d.eachChunk(func(c *chunk) { c.feedback.Undo() })
	case *protocol.Export:
		return d.atChunk(request.Chunk, request.Plane, func(index int) error { return d.export(index, request, reply) })
	case *protocol.Import:
		return d.atChunk(request.Chunk, request.Plane, func(index int) error { return d.importPlane(index, request) })
	case *protocol.DescribeResidual:
		return d.atChunk(request.Chunk, protocol.ResidualPlane, func(index int) error {
			state := &d.chunks[index].feedback
			reply(&protocol.Residual{Codec: state.Codec, Rate: state.Rate, Present: state.Residual != nil}, nil)
			return nil
		})
	case *protocol.SetResidual:
		return d.atChunk(request.Chunk, protocol.ResidualPlane, func(index int) error {
			if len(request.Data) != 0 && len(request.Data) != d.ChunkBytes(index, tensor.Float32) {
				return errUnknown(request)
			}
			defer d.changed(index)
			return d.chunks[index].feedback.Restore(d.pool, request.Residual.Codec, request.Residual.Rate, request.Data, nil)
		})
	case *protocol.SetRows:
		return d.setRows(request.Data)
	default:
		return errUnknown(request)
	}
	return nil
}

func (d *Dense) eachChunk(change func(*chunk)) {
	for index := range d.chunks {
		change(&d.chunks[index])
		d.changed(index)
	}
}

// atChunk checks a request's chunk, which counts from the start of the key, and its plane.
func (d *Dense) atChunk(chunk int, plane protocol.Plane, serve func(index int) error) error {
	if chunk < d.part.First || chunk >= d.part.End() || !plane.Valid(d.dtype) && plane != protocol.ResidualPlane {
		return wire.Malformed("there is no chunk %d of plane %d here", chunk, plane)
	}
	return serve(chunk - d.part.First)
}

// describe speaks for the first chunk, which every push updates with all the rest.
func (d *Dense) describe() *protocol.State {
	c := &d.chunks[0]
	state := &protocol.State{Class: c.class, Steps: c.steps}
	for plane := range protocol.StatePlanes {
		if *c.plane(plane) != nil {
			state.Planes = append(state.Planes, plane)
		}
	}
	return state
}

// export gives zeros for state of another size than the asker expects, which a push has just put in place.
func (d *Dense) export(index int, request *protocol.Export, reply Reply) (err error) {
	held := *d.chunks[index].plane(request.Plane)
	switch {
	case request.Plane == protocol.MasterPlane:
		held, err = d.Weights(index)
	case held == nil || len(held.Data) != request.Bytes:
		return nil
	default:
		held.Retain()
	}
	if err == nil {
		d.rows.lend(protocol.ValuePlane)
		d.rows.lend(request.Plane)
		reply(&protocol.Done{Data: held.Data}, held)
	}
	return err
}

func (d *Dense) importPlane(index int, request *protocol.Import) error {
	c := &d.chunks[index]
	switch {
	case request.Plane.IsSlot() && len(request.Data) != d.slotBytes(index, c.class):
		return nil // Another worker's push has changed the class since the reset.
	case !request.Plane.IsSlot() && len(request.Data) != d.ChunkBytes(index, request.Plane.DType(d.dtype)):
		return errUnknown(request)
	}
	data, err := d.pool.Copy(request.Data)
	if err != nil {
		return err
	}
	d.journal.Forget()
	swap(c.plane(request.Plane), data)
	swap(&c.encoded, nil)
	d.changed(index)
	return nil
}
