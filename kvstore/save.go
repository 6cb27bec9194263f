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

// Save writes a checkpoint. Every member calls it, and the leader alone opens the directory.
func (s *Store) Save(directory string) (*core.Task, error) {
	return s.runErrand("save", func(e *errand) error { return e.together(func() error { return e.save(directory) }) })
}

// save has the others wait, so that nothing changes while the leader reads.
func (e *errand) save(directory string) (outcome error) {
	if !e.Elastic {
		return e.gatherResiduals(func(workers *workerResiduals) error { return e.write(directory, workers) })
	}
	// Workers' residuals are as mortal as the workers.
	if e.leads() {
		outcome = e.write(directory, &workerResiduals{byRank: [][]checkpoint.Feedback{{}}})
	}
	_, err := e.share(e.leader, outcome, nil)
	return err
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

// keysInOrder needs no lock after the barrier: each key has its layout, and no call can add one.
func (e *errand) keysInOrder() []Key {
	return slices.SortedFunc(maps.Keys(e.keys), func(a, b Key) int { return cmp.Compare(e.keys[a].layout.ID, e.keys[b].layout.ID) })
}

func (e *errand) describeContents(keys []Key, workers [][]checkpoint.Feedback) (contents *checkpoint.Contents, err error) {
	contents = &checkpoint.Contents{Default: savedOptimizer(e.defaultSettings)}
	for _, key := range keys {
		saved, err := e.describeForSaving(key)
		if err != nil {
			return nil, err
		}
		contents.Keys = append(contents.Keys, saved)
	}
	contents.Compression, err = e.describeCompression(workers)
	return contents, err
}

func (e *errand) write(directory string, workers *workerResiduals) error {
	keys := slices.DeleteFunc(e.keysInOrder(), func(key Key) bool { return key.Reduced != "" })
	contents, err := e.describeContents(keys, workers.byRank)
	if err != nil {
		return err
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
		if holder, isFeedback := checkpoint.HolderOf(index); isFeedback && holder == checkpoint.Servers {
			return e.readServerResiduals(contents.Compression.Servers, out)
		} else if isFeedback {
			return workers.write(holder, out)
		}
		known, class := e.keys[keys[index]], contents.Keys[index].StateClass
		if known.table != nil {
			return e.readTablePlane(known, plane, class, out)
		}
		return e.readPlane(known, planeNamed(plane, class), class, out)
	})
}
