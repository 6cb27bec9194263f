package kvstore

import (
	"cmp"
	"context"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// Save writes a checkpoint. Every member calls it, and member 0 alone opens the directory.
func (s *Store) Save(directory string) (*core.Task, error) {
	return s.runErrand("save", func(e *errand) error {
		if err := e.meet(); err != nil {
			return err
		}
		var outcome error
		if e.Rank == 0 {
			outcome = e.write(directory)
		}
		// The others wait here, so nothing changes while member 0 reads.
		_, err := e.share(0, outcome, nil)
		return err
	})
}

func savedOptimizer(settings *optim.Settings) *checkpoint.Optimizer {
	if settings == nil {
		return nil
	}
	return &checkpoint.Optimizer{Class: settings.Class(), Settings: settings.Values()}
}

func (e *errand) describeForSaving(key Key) (saved checkpoint.Key, err error) {
	known := e.keys[key]
	saved = checkpoint.Key{Named: key.Named, Name: key.Name, Number: key.Number, Spec: known.spec, Optimizer: savedOptimizer(known.settings)}
	var state protocol.TableState
	if known.table == nil {
		state.State, err = e.describe(known)
	} else {
		state, err = e.describeTable(known)
		saved.Table = &checkpoint.Table{Options: *known.table, Rows: state.Rows, Candidates: state.Candidates}
		saved.Spec = saved.Table.Spec()
	}
	saved.StateClass, saved.Steps, saved.Planes = state.Class, state.Steps, planeNames(state.State)
	return saved, err
}

// write reads the store's keys without the lock: after the barrier each has its layout, and no call can add one.
func (e *errand) write(directory string) error {
	keys := slices.SortedFunc(maps.Keys(e.keys), func(a, b Key) int { return cmp.Compare(e.keys[a].layout.ID, e.keys[b].layout.ID) })
	keys = slices.DeleteFunc(keys, func(key Key) bool { return key.Reduced != "" })
	contents := &checkpoint.Contents{Default: savedOptimizer(e.defaultSettings)}
	for _, key := range keys {
		saved, err := e.describeForSaving(key)
		if err != nil {
			return err
		}
		contents.Keys = append(contents.Keys, saved)
	}
	// Writing may take as long as it needs, but the wait for another job's save into the folder must end.
	ctx, cancel := context.WithCancelCause(e.ctx)
	defer cancel(nil)
	timeout := e.Node.Config.Timeout
	waiting := time.AfterFunc(timeout, func() {
		cancel(status.Errorf(status.Timeout, "save timed out after %v; use another folder, or raise the timeout (GRADWIRE_TIMEOUT)", timeout))
	})
	defer waiting.Stop()
	return checkpoint.Save(ctx, directory, contents, func(index int, plane string, out io.Writer) error {
		waiting.Stop()
		known, class := e.keys[keys[index]], contents.Keys[index].StateClass
		if known.table != nil {
			return e.readTablePlane(known, plane, class, out)
		}
		return e.readPlane(known, planeNamed(plane, class), class, out)
	})
}
