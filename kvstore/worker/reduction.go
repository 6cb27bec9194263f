package worker

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/kvstore/compress"
)

// reduction is an all-reduce that runs on the servers, where a codec can keep residuals, and a round can close
// without a lost member. Once the members have agreed on it, it is a pushpull of a key that stands for its name and spec.
type reduction struct {
	node.Request
	store *Store
	call  collective.Call
	claim collective.Claim
	codec *compress.Settings
	stage *node.Request
	step  uint32
	// sending keeps the end of an elastic store's step from overtaking the push, which begins only after the meeting.
	sending *batch
}

// codecOf is nil for a collective that is not compressed.
func (s *Store) codecOf(call *collective.Call) (*compress.Settings, error) {
	if call.Kind != collective.AllReduce || call.Name == "" || len(call.Inputs) != 1 {
		return nil, nil
	}
	codec, listed := s.codecs.of(Key{Named: true, Name: call.Name})
	input := call.Inputs[0]
	fit := compressible(input.DType) && (call.Op == reduce.Sum || call.Op == reduce.Mean)
	switch {
	case codec == nil:
		return nil, nil
	case codec.Skips(len(input.Data)) && fit && listed:
		return codec.ForSmallKeys(), nil
	case codec.Skips(len(input.Data)):
		return nil, nil // One that nobody listed may be a metric, which momentum would spoil.
	case fit:
		return codec, nil
	case !listed:
		return nil, nil
	case !compressible(input.DType):
		return nil, errIncompressible(call.String(), input.DType, codec)
	}
	return nil, status.Errorf(status.Argument, "%v has op %v, and only a sum or a mean can be compressed; set its compression to none", call, call.Op)
}

func (s *Store) startReduction(call *collective.Call, codec *compress.Settings) (*node.Request, error) {
	r := &reduction{store: s, call: *call, codec: codec, step: s.step}
	if codec != nil {
		r.call.Codec = codec.String()
	}
	if s.Elastic {
		return r.meet()
	}
	agreement, err := s.collectives.Agree(&r.call, &r.claim)
	if err != nil {
		return nil, err
	}
	s.Begin(&r.Request, r)
	r.await(agreement, r.exchange)
	return &r.Request, nil
}

// meet agrees at the scheduler, which alone knows who is still a member.
func (r *reduction) meet() (*node.Request, error) {
	s := r.store
	if err := s.collectives.Reserve(&r.call, &r.claim); err != nil {
		return nil, err
	}
	s.Begin(&r.Request, r)
	terms := fmt.Appendf(nil, "%s in step %d", r.call.Describe(), r.step)
	meeting := s.Meet(r.Describe(), node.Arrival{Name: r.Describe(), Step: r.step, Share: terms})
	r.sending = s.sending.join()
	r.await(&meeting.Request, func() {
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

func (r *reduction) await(stage *node.Request, next func()) {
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
	var exchange *node.Request
	if err == nil {
		exchange, err = s.start(&call{verb: verbAllReduce, priority: r.call.Priority, codec: r.codec, op: r.call.Op, step: r.step}, key, r.call.Inputs, r.call.Outputs)
	}
	if err != nil {
		s.Fail(err)
		return
	}
	s.hidden.use(s.keys[key[0]])
	r.await(exchange, func() { r.Complete(nil) })
}

// Complete also frees the all-reduce's memory for later calls.
func (r *reduction) Complete(err error) {
	r.claim.Release()
	r.Request.Complete(err)
	if !r.store.abandoned {
		r.sending.leave()
	}
}

// Describe implements node.Operation.
func (r *reduction) Describe() string { return r.call.String() }

// Awaited implements node.Operation.
func (r *reduction) Awaited() []int { return r.stage.Operation().Awaited() }
