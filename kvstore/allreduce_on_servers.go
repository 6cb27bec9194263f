package kvstore

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/kvstore/compress"
)

// reduction is an all-reduce that runs on the servers, where a codec can keep residuals, and a round can close
// without a lost member. Once the members have agreed on it, it is a pushpull of a key that stands for its name and spec.
type reduction struct {
	core.Request
	store *Store
	call  collective.Call
	codec *compress.Settings
	stage *core.Request
	step  uint32
}

// codecOf is nil for a collective that is not compressed.
func (s *Store) codecOf(call *collective.Call) (*compress.Settings, error) {
	if call.Kind != collective.AllReduce || call.Name == "" || len(call.Inputs) != 1 {
		return nil, nil
	}
	codec, listed := s.codecs.of(Key{Named: true, Name: call.Name})
	switch input := call.Inputs[0]; {
	case codec == nil || codec.Skips(len(input.Data)):
		return nil, nil
	case compressible(input.DType) && (call.Op == reduce.Sum || call.Op == reduce.Mean):
		return codec, nil
	case !listed:
		return nil, nil
	case !compressible(input.DType):
		return nil, errIncompressible(call.String(), input.DType, codec)
	}
	return nil, status.Errorf(status.Argument, "%v has op %v, and only a sum or a mean can be compressed; set its compression to none", call, call.Op)
}

func (s *Store) startReduction(call *collective.Call, codec *compress.Settings) (*core.Request, error) {
	r := &reduction{store: s, call: *call, codec: codec, step: s.step}
	if codec != nil {
		r.call.Codec = codec.String()
	}
	if s.Elastic {
		return r.meet()
	}
	agreement, err := s.collectives.Start(&r.call)
	if err != nil {
		return nil, err
	}
	s.Begin(&r.Request, r)
	r.await(agreement, r.exchange)
	return &r.Request, nil
}

// meet agrees at the scheduler, which alone knows who is still a member.
func (r *reduction) meet() (*core.Request, error) {
	s := r.store
	if err := s.collectives.Check(&r.call); err != nil {
		return nil, err
	}
	s.Begin(&r.Request, r)
	terms := fmt.Appendf(nil, "%s in step %d", r.call.Terms(), r.step)
	meeting := s.Meet(r.Describe(), core.Arrival{Name: r.Describe(), Step: r.step, Share: terms})
	sending := s.sending.join() // the end of the step must not overtake its push
	r.await(&meeting.Request, func() {
		defer sending.leave()
		odd := slices.IndexFunc(meeting.Shares, func(other []byte) bool { return !bytes.Equal(other, meeting.Shares[0]) })
		if odd < 0 {
			r.exchange()
			return
		}
		r.Complete(status.Errorf(status.Mismatch, "workers disagree on %s: rank %d called %s, but rank %d called %s; make the same call on every worker",
			r.Describe(), meeting.Nodes[0], meeting.Shares[0], meeting.Nodes[odd], meeting.Shares[odd]))
	})
	return &r.Request, nil
}

func (r *reduction) await(stage *core.Request, next func()) {
	r.stage = stage
	stage.Then(func(err error) {
		if err != nil {
			r.Complete(err)
		} else if !r.store.abandoned {
			next()
		}
	})
}

func (r *reduction) exchange() {
	s, spec := r.store, r.call.Inputs[0].Spec
	key := []Key{{Named: true, Name: r.call.Name, Reduced: spec.String()}}
	var err error
	if s.keys[key[0]] == nil {
		_, err = s.start(&call{verb: verbInit}, key, []tensor.Tensor{{Spec: spec}}, nil)
	}
	var exchange *core.Request
	if err == nil {
		exchange, err = s.start(&call{verb: verbAllReduce, priority: r.call.Priority, codec: r.codec, op: r.call.Op, step: r.step}, key, r.call.Inputs, r.call.Outputs)
	}
	if err != nil {
		s.Fail(err)
		return
	}
	r.await(exchange, func() { r.Complete(nil) })
}

// Describe implements core.Operation.
func (r *reduction) Describe() string { return r.call.String() }

// Awaited implements core.Operation.
func (r *reduction) Awaited() []int { return r.stage.Operation().Awaited() }
