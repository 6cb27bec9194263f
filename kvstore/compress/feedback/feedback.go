// Package feedback runs a codec on one chunk, on a worker or a server, and holds what it carries to the next push.
// A chunk has one Encoding at a time, and a change of codec starts its State from zeros.
package feedback

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/compress"
)

// State is what one chunk carries from push to push. The loop's lock guards it.
type State struct {
	// Codec made the planes, at a learning rate of Rate, or 0 if it was given none.
	Codec string
	Rate  float64
	// The planes are float32. Nil stands for zeros.
	Residual, Momentum *buffer.Buffer

	before undoCopy
}

// undoCopy is a state as the last push found it. It is empty unless that push's codec asked for it.
type undoCopy struct {
	rate               float64
	residual, momentum *buffer.Buffer
}

func (u *undoCopy) drop() {
	u.residual.Release()
	u.momentum.Release()
	*u = undoCopy{}
}

// Drop frees the planes.
func (s *State) Drop() {
	s.Residual.Release()
	s.Momentum.Release()
	s.before.drop()
	*s = State{}
}

// Planes is the number of buffers that a State can have.
const Planes = 4

// Buffers and Rates point to all that a state holds beside its Codec, for a snapshot to read or restore. A buffer
// that the snapshot retains is never written.
func (s *State) Buffers() [Planes]**buffer.Buffer {
	return [...]**buffer.Buffer{&s.Residual, &s.Momentum, &s.before.residual, &s.before.momentum}
}

// Rates goes with Buffers.
func (s *State) Rates() [2]*float64 { return [...]*float64{&s.Rate, &s.before.rate} }

// Restore copies the planes. An empty one stands for zeros.
func (s *State) Restore(pool *buffer.Pool, codec string, rate float64, residual, momentum []byte) (err error) {
	s.Drop()
	s.Codec = codec
	s.Rate = rate
	if len(residual) > 0 {
		s.Residual, err = pool.Copy(residual)
	}
	if err == nil && len(momentum) > 0 {
		s.Momentum, err = pool.Copy(momentum)
	}
	return err
}

func (s *State) keepUndoCopy(pool *buffer.Pool) (err error) {
	s.before.rate = s.Rate
	if s.Residual != nil {
		s.before.residual, err = pool.Copy(s.Residual.Data)
	}
	if err == nil && s.Momentum != nil {
		s.before.momentum, err = pool.Copy(s.Momentum.Data)
	}
	return err
}

// Undo goes back to the copy that the last push kept, or else to zeros. Every worker asks a server for it, so a second
// call changes nothing. The planes are then shared with the copy, which the next push lets go before it writes them.
func (s *State) Undo() {
	s.Rate = s.before.rate
	share(&s.Residual, s.before.residual)
	share(&s.Momentum, s.before.momentum)
}

func share(held **buffer.Buffer, next *buffer.Buffer) {
	if next != nil {
		next.Retain()
	}
	(*held).Release()
	*held = next
}

// Server stands for the sender of a sum.
const Server = -1

// Limit is compress.Chunk's for one of so many addends of a key. A sum that overflows float16 must show at once,
// and not seep out of the residuals over many rounds.
func Limit(key tensor.DType, addends int) float32 {
	const largestFloat16 = 65504
	if key == tensor.Float16 {
		return largestFloat16 / float32(addends)
	}
	return 0
}

// Encoding is one chunk's turn through a codec. Only Run may be called without the lock.
// It holds the memory that it uses, so its state may be dropped meanwhile.
type Encoding struct {
	codec              *compress.Settings
	at                 compress.Chunk
	residual, momentum plane
	payload            *buffer.Buffer
	encoded            bool
}

type plane struct {
	*buffer.Buffer
	fresh bool
}

func (p *plane) take(pool *buffer.Pool, kept **buffer.Buffer, wanted bool, bytes int) (err error) {
	if !wanted {
		(*kept).Release()
		*kept = nil
		return nil
	}
	p.fresh = *kept == nil
	if p.fresh {
		*kept, err = pool.Get(bytes)
	} else {
		err = pool.Unshare(kept)
	}
	if err != nil {
		return err
	}
	p.Buffer = (*kept).Retain()
	return nil
}

func (p *plane) floats() []float32 {
	if p.Buffer == nil {
		return nil
	}
	if p.fresh {
		clear(p.Data)
	}
	return tensor.View[float32](p.Data)
}

// Prepare gets the memory. The chunk's earlier encoding must have finished.
func (e *Encoding) Prepare(pool *buffer.Pool, state *State, codec *compress.Settings, elements int, at compress.Chunk) (err error) {
	if state.Codec != codec.Name() {
		state.Drop()
		state.Codec = codec.Name()
	}
	state.before.drop()
	if codec.KeepsUndo() {
		if err = state.keepUndoCopy(pool); err != nil {
			return err
		}
	}
	at.Carry = 1
	if state.Rate > 0 && codec.Rate() > 0 {
		at.Carry = float32(state.Rate / codec.Rate())
	}
	e.codec, e.at = codec, at
	err = e.residual.take(pool, &state.Residual, codec.KeepsResidual(), 4*elements)
	if err == nil {
		err = e.momentum.take(pool, &state.Momentum, codec.KeepsMomentum() && at.Sender != Server, 4*elements)
	}
	if err == nil {
		e.payload, err = pool.Get(codec.MaxBytes(elements, at))
	}
	return err
}

// Run returns the payload, and spoils values. It returns false if values must travel whole instead.
func (e *Encoding) Run(values []float32) ([]byte, bool) {
	bytes, encoded := e.codec.Encode(e.payload.Data, values, e.residual.floats(), e.momentum.floats(), e.at)
	e.payload.Data = e.payload.Data[:bytes]
	e.encoded = encoded
	return e.payload.Data, encoded
}

// Finish gives the caller the payload, or nil if there is none.
func (e *Encoding) Finish(state *State) (payload *buffer.Buffer) {
	if e.encoded {
		payload = e.payload.Retain()
		if e.codec.Rate() > 0 {
			state.Rate = e.codec.Rate()
		}
	}
	e.Release()
	return payload
}

// Release may be called at any point, and again.
func (e *Encoding) Release() {
	e.residual.Release()
	e.momentum.Release()
	e.payload.Release()
	*e = Encoding{}
}
