package kvstore

import (
	"cmp"
	"fmt"
	"io"
	"math"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/optim"
)

// Load restores a checkpoint. Every member calls it, and member 0 alone opens the directory.
func (s *Store) Load(directory string) (*core.Task, error) {
	return s.runErrand("load", func(e *errand) error {
		outcome := e.meet()
		if outcome != nil {
			return outcome
		}
		var reader *checkpoint.Reader
		var listing wire.Fields
		if e.Rank == 0 {
			if reader, outcome = checkpoint.Open(e.ctx, directory); outcome == nil {
				defer reader.Close()
				listing, outcome = e.list(reader)
			}
		}
		listed, err := e.share(0, outcome, listing)
		if err != nil {
			return err
		}
		// From here on the store changes. It must never serve half a checkpoint, so a failure fails it.
		if err = e.adopt(listed); err == nil && reader != nil {
			err = e.install(reader)
		}
		if err != nil {
			e.Node.Engine.Do(func() { e.Fail(fmt.Errorf("%s has failed partway through a load: %w", e.Label, err)) })
			return err
		}
		return e.do(e.barrier)
	})
}

func keyOf(saved *checkpoint.Key) Key {
	return Key{Named: saved.Named, Name: saved.Name, Number: saved.Number}
}

func appendOptimizer(fields wire.Fields, saved *checkpoint.Optimizer) (wire.Fields, error) {
	if saved == nil {
		return fields.Bytes(nil), nil
	}
	settings, err := optim.New(saved.Class, saved.Settings)
	if err != nil {
		return nil, err
	}
	return fields.Bytes(settings.Encoded()), nil
}

func readOptimizer(listed *wire.Reader) (*optim.Settings, error) {
	if encoded := listed.Bytes(); len(encoded) > 0 {
		return optim.Decode(encoded)
	}
	return nil, listed.Err()
}

// list holds the checkpoint against the store, and encodes what every member must know of it.
func (e *errand) list(reader *checkpoint.Reader) (wire.Fields, error) {
	listing, err := appendOptimizer(wire.Fields(nil).Int(len(reader.Contents.Keys)), reader.Contents.Default)
	for i := 0; err == nil && i < len(reader.Contents.Keys); i++ {
		saved := &reader.Contents.Keys[i]
		key := keyOf(saved)
		if known := e.keys[key]; known != nil && !known.spec.Equal(saved.Spec) {
			return nil, status.Errorf(status.Mismatch, "the checkpoint has key %v as %v, but the store holds it as %v; nothing was loaded",
				key, saved.Spec, known.spec)
		}
		if err = key.check(); err == nil {
			listing, err = appendOptimizer(listing.Text(key.String()).Spec(saved.Spec), saved.Optimizer)
		}
	}
	return listing, err
}

// adopt creates the keys that are missing, as zeros, and takes over every key's optimizer.
func (e *errand) adopt(listed *wire.Reader) error {
	count := listed.Int(math.MaxInt32)
	forFutureKeys, err := readOptimizer(listed)
	var keys []Key
	var values []tensor.Tensor
	var settings []*optim.Settings
	for err == nil && len(keys) < count {
		key, keyErr := ParseKey(listed.Text())
		keys, values = append(keys, key), append(values, tensor.Tensor{Spec: listed.Spec()})
		optimizer, optimizerErr := readOptimizer(listed)
		settings, err = append(settings, optimizer), cmp.Or(keyErr, optimizerErr)
	}
	if err != nil {
		return err
	}
	return e.do(func() (*core.Request, error) {
		request, err := e.start(&call{verb: verbInit}, keys, values, nil)
		for i := 0; err == nil && i < count; i++ {
			e.keys[keys[i]].settings = settings[i]
		}
		e.defaultSettings = forFutureKeys
		return request, err
	})
}

func (e *errand) install(reader *checkpoint.Reader) error {
	saved := reader.Contents.Keys
	e.Node.Engine.Do(func() {
		for i := range saved {
			e.resetState(e.keys[keyOf(&saved[i])], saved[i].StateClass, saved[i].Steps)
		}
	})
	return reader.Stream(e.ctx, func(index int, plane string, in io.Reader) error {
		return e.writePlane(e.keys[keyOf(&saved[index])], planeNamed(plane, saved[index].StateClass), in)
	})
}
