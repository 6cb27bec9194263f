package worker

import (
	"bytes"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/compress/feedback"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// codecWindow is how many of a channel's chunks are with the compute pool, each way.
const codecWindow = 4

// coding is a channel's chunks on their way through a codec. The compute pool works on copies, never on the
// caller's memory, so a failing store can give that back at once.
type coding struct {
	outgoing fifo.Queue[*encoder] // of the oldest send, from its next chunk on
	incoming fifo.Queue[*decoder]
	decoding int // the first of incoming that has not been started
	// unrestored is what the server is to get before the next push.
	unrestored []chunkSnapshot
}

type encoder struct {
	feedback.Encoding
	channel *channel
	index   int
	round   protocol.Round
	state   *feedback.State
	// data is the chunk as float32, and once done, what is to be sent.
	data          *buffer.Buffer
	done, encoded bool
}

// encodeAhead reports whether the next chunk of a compressed push is ready.
func (c *channel) encodeAhead(a *access) bool {
	for c.outgoing.Len() < codecWindow && c.sent+c.outgoing.Len() < c.part.Chunks {
		if err := c.encode(a, c.sent+c.outgoing.Len()); err != nil {
			c.key.store.Fail(err)
			return false
		}
	}
	return (*c.outgoing.At(0)).done
}

func (c *channel) encode(a *access, index int) (err error) {
	key, owner := c.key, c.key.store.Node.Loop
	first, end := key.grid.Span(c.part.First + index)
	job := key.store.encoders.Take()
	*job = encoder{channel: c, index: index, round: a.round, state: &key.carried.chunks[c.part.First+index]}
	at := compress.Chunk{First: first, KeyElements: key.grid.Elements, Nonce: a.nonce, Sender: key.store.Rank,
		Limit: feedback.Limit(key.Spec.DType, len(key.store.Members))}
	job.data, err = owner.Pool.Get(4 * (end - first))
	if err == nil {
		err = job.Prepare(&owner.Pool, job.state, a.codec, end-first, at)
	}
	if err != nil {
		job.release()
		return err
	}
	c.sumChunk(job.data.Data, a, index)
	c.outgoing.Push(job)
	owner.Compute(job)
	return nil
}

func (e *encoder) release() {
	e.Release()
	e.data.Release()
}

// Bytes implements loop.Job.
func (e *encoder) Bytes() int { return len(e.data.Data) }

// Run implements loop.Job.
func (e *encoder) Run() {
	defer e.channel.codecSpan("encode", e.index).Round(e.round.Step, e.round.Turn).Bytes(e.Bytes()).End(nil)
	e.Encoding.Run(tensor.View[float32](e.data.Data))
}

// Finish implements loop.Job.
func (e *encoder) Finish() {
	if e.channel.key.store.abandoned {
		e.release()
		return
	}
	if payload := e.Encoding.Finish(e.state); payload != nil {
		e.data.Release()
		e.data = payload
		e.encoded = true
	}
	e.done = true
	e.channel.resume()
}

// takeEncoded returns the chunk that encodeAhead found ready.
func (c *channel) takeEncoded() (*buffer.Buffer, protocol.Encoding) {
	job := c.outgoing.Pop()
	data, encoding := job.data, protocol.Widened
	if job.encoded {
		encoding = protocol.Compressed
	}
	*job = encoder{}
	c.key.store.encoders.Give(job, mostSpares)
	return data, encoding
}

// decoder is one chunk of an answer. Its codec is nil if it came whole, and only waits behind others.
type decoder struct {
	channel         *channel
	access          *access
	index           int
	codec           *compress.Settings
	payload, values *buffer.Buffer
	failure         error
	running, done   bool
}

// decode takes the next chunk of the oldest pull's answer, and counts it as answered once it has been delivered.
func (c *channel) decode(a *access, value *protocol.Value) (err error) {
	s := c.key.store
	job := s.decoders.Take()
	*job = decoder{channel: c, access: a, index: c.answered}
	if len(value.Codec) > 0 {
		if !bytes.Equal(s.lastCodec.Encoded(), value.Codec) {
			s.lastCodec, err = compress.Decode(value.Codec)
		}
		job.codec = s.lastCodec
		if err != nil || job.codec == nil || !compressible(c.key.Spec.DType) {
			return wire.Malformed("key %s was answered in an unknown encoding", c.key.name)
		}
	} else if len(value.Data) != c.chunkBytes(c.answered, c.key.Spec.DType) {
		return c.errOutOfTurn()
	}
	if job.payload, err = s.Node.Loop.Pool.Copy(value.Data); err != nil {
		s.Fail(err)
		return nil
	}
	c.incoming.Push(job)
	c.runDecoders()
	return nil
}

// runDecoders delivers what is done, in order, and starts what the window has room for.
func (c *channel) runDecoders() {
	s := c.key.store
	for c.incoming.Len() > 0 {
		if oldest := *c.incoming.At(0); c.decoding > 0 && oldest.done {
			c.decoding--
			c.incoming.Pop().deliver()
		} else if c.decoding < min(codecWindow, c.incoming.Len()) {
			if err := (*c.incoming.At(c.decoding)).start(); err != nil {
				s.Fail(err)
				return
			}
			c.decoding++
		} else {
			return
		}
	}
}

func (d *decoder) start() (err error) {
	c := d.channel
	if d.codec == nil {
		d.done = true
		return nil
	}
	owner := c.key.store.Node.Loop
	d.values, err = owner.Pool.Get(4 * c.key.grid.Length(c.part.First+d.index))
	if err == nil {
		d.running = true
		owner.Compute(d)
	}
	return err
}

// Bytes implements loop.Job.
func (d *decoder) Bytes() int { return len(d.values.Data) }

// Run implements loop.Job.
func (d *decoder) Run() {
	defer d.channel.codecSpan("decode", d.index).Round(d.access.round.Step, d.access.round.Turn).Bytes(d.Bytes()).End(nil)
	clear(d.values.Data)
	d.failure = d.codec.Add(tensor.View[float32](d.values.Data), d.payload.Data)
}

// Finish implements loop.Job.
func (d *decoder) Finish() {
	d.running = false
	switch s := d.channel.key.store; {
	case s.abandoned:
		d.release()
	case d.failure != nil:
		s.Fail(d.failure)
	default:
		d.done = true
		d.channel.runDecoders()
	}
}

func (d *decoder) deliver() {
	a := d.access
	for i := 0; i < len(a.outs) && !a.void; i++ {
		if out := d.channel.chunk(a.outs[i], d.index); d.codec == nil {
			copy(out, d.payload.Data)
		} else {
			reduce.Narrow(a.key.Spec.DType, out, d.values.Data)
		}
	}
	d.release()
	*d = decoder{}
	a.key.store.decoders.Give(d, mostSpares)
	a.answered(0)
}

func (d *decoder) release() {
	d.payload.Release()
	d.values.Release()
}

// abandon leaves the jobs that are with the compute pool to their Finish.
func (c *coding) abandon() {
	for c.outgoing.Len() > 0 {
		if job := c.outgoing.Pop(); job.done {
			job.release()
		}
	}
	for c.incoming.Len() > 0 {
		if job := c.incoming.Pop(); !job.running {
			job.release()
		}
	}
}
