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
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/table"
)

// Load restores a checkpoint. Every member calls it, and the leader alone opens the directory.
func (s *Store) Load(directory string) (*core.Task, error) {
	return s.runErrand("load", func(e *errand) error {
		changed := false
		err := e.together(func() error { return e.load(directory, &changed) })
		if err != nil && changed {
			// It must never serve half a checkpoint.
			e.Node.Engine.Do(func() { e.Fail(fmt.Errorf("%s has failed partway through a load: %w", e.Label, err)) })
		}
		return err
	})
}

func (e *errand) load(directory string, changed *bool) (outcome error) {
	var reader *checkpoint.Reader
	var listing wire.Fields
	if e.leads() {
		if reader, outcome = checkpoint.Open(e.ctx, directory); outcome == nil {
			defer reader.Close()
			listing, outcome = e.list(reader)
		}
	}
	listed, err := e.share(e.leader, outcome, listing)
	if err != nil {
		return err
	}
	*changed = true
	if err = e.restore(listed, reader); e.Elastic && (err == nil || e.leads()) {
		_, err = e.share(e.leader, err, nil) // which tells the others whether the leader lived to finish
	}
	if err != nil {
		return err
	}
	*changed = false
	return e.pause()
}

// restore takes a nil reader on all members but the leader.
func (e *errand) restore(listed *wire.Reader, reader *checkpoint.Reader) error {
	if err := e.adopt(listed); err != nil {
		return err
	}
	compression, err := readCompression(listed)
	if err == nil {
		err = e.adoptCompression(compression)
	}
	if err == nil && e.Elastic {
		e.Node.Engine.Do(func() { e.resetCarried(nil) })
	} else if err == nil {
		err = e.scatterResiduals(compression, reader)
	}
	if err != nil || reader == nil {
		return err
	}
	return e.install(reader)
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

// checkFits refuses a saved key that cannot be loaded into known, which is nil if the store lacks the key.
func checkFits(saved *checkpoint.Key, known *entry) error {
	key := keyOf(saved)
	if err := key.check(); err != nil {
		return err
	}
	if saved.Table == nil {
		if err := checkStateFits(key.String(), saved.Spec, saved.StateClass); err != nil {
			return err
		}
	}
	switch {
	case known == nil:
		return nil
	case saved.Table == nil && known.table == nil && known.spec.Equal(saved.Spec):
		return nil
	case saved.Table != nil && known.table != nil && sameRows(saved.Table.Options, *known.table):
		return nil
	}
	return status.Errorf(status.Mismatch, "the checkpoint has key %v as %s, but the store holds it as %s; nothing was loaded",
		key, describeForm(saved.Spec, optionsOf(saved)), describeForm(known.spec, known.table))
}

// optionsOf is nil for a dense key.
func optionsOf(saved *checkpoint.Key) *table.Spec {
	if saved.Table == nil {
		return nil
	}
	return &saved.Table.Options
}

// list holds the checkpoint against the store, and encodes what every member must know of it.
func (e *errand) list(reader *checkpoint.Reader) (wire.Fields, error) {
	listing, err := appendOptimizer(wire.Fields(nil).Int(len(reader.Contents.Keys)), reader.Contents.Default)
	for i := 0; err == nil && i < len(reader.Contents.Keys); i++ {
		saved := &reader.Contents.Keys[i]
		key := keyOf(saved)
		known := e.keys[key]
		if err := checkFits(saved, known); err != nil {
			return nil, err
		}
		options := optionsOf(saved)
		if known != nil {
			options = known.table // The store's limits stay in force.
		}
		listing, err = appendOptimizer(protocol.AppendForm(listing.Text(key.String()), saved.Spec, options), saved.Optimizer)
	}
	if err != nil {
		return nil, err
	}
	return appendCompression(listing, reader.Contents.Compression)
}

// listedKey is what list says of one key.
type listedKey struct {
	key      Key
	spec     tensor.Spec
	table    *table.Spec
	settings *optim.Settings
}

func readListedKey(listed *wire.Reader) (listedKey, error) {
	key, keyErr := ParseKey(listed.Text())
	spec, options, formErr := protocol.ReadForm(listed)
	settings, err := readOptimizer(listed)
	return listedKey{key, spec, options, settings}, cmp.Or(keyErr, formErr, err)
}

// adopt creates the keys that are missing, as zeros or empty tables, and takes over every key's optimizer.
func (e *errand) adopt(listed *wire.Reader) error {
	count := listed.Int(math.MaxInt32)
	forFutureKeys, err := readOptimizer(listed)
	var all []listedKey
	var dense []Key
	var values []tensor.Tensor
	for err == nil && len(all) < count {
		var next listedKey
		next, err = readListedKey(listed)
		if all = append(all, next); next.table == nil {
			dense, values = append(dense, next.key), append(values, tensor.Tensor{Spec: next.spec})
		} else if err == nil {
			err = e.do(func() (*core.Request, error) { return e.startTable(next.key, *next.table) })
		}
	}
	if err != nil {
		return err
	}
	return e.do(func() (*core.Request, error) {
		request, err := e.start(&call{verb: verbInit}, dense, values, nil)
		for i := 0; err == nil && i < count; i++ {
			e.keys[all[i].key].settings = all[i].settings
		}
		e.defaultSettings = forFutureKeys
		return request, err
	})
}

func (e *errand) install(reader *checkpoint.Reader) error {
	saved := reader.Contents.Keys
	for i := range saved {
		if saved[i].Table == nil {
			e.Node.Engine.Do(func() { e.resetState(e.keys[keyOf(&saved[i])], saved[i].StateClass, saved[i].Steps) })
		} else if err := e.installTable(reader, i); err != nil {
			return err
		}
	}
	if err := e.installServerResiduals(reader); err != nil {
		return err
	}
	// This comes last, since its checksums also vouch for the tables and residuals.
	return reader.Stream(e.ctx, func(index int, plane string, in io.Reader) error {
		if saved[index].Table != nil {
			return nil
		}
		class := saved[index].StateClass
		return e.writePlane(e.keys[keyOf(&saved[index])], planeNamed(plane, class), class, in)
	})
}
