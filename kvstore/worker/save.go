package worker

import (
	"cmp"
	"context"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/snapshot"
)

// Save writes a checkpoint. Every member calls it, and the leader alone opens the directory.
func (s *Store) Save(directory string) (*node.Task, error) {
	return s.runExclusive(verbSave, func(p *procedure) error {
		return together(p, func(members *lockstep) error {
			return (&saver{residualTransfer{lockstep: members}, directory}).save()
		})
	})
}

// saver is one member's part in a save.
type saver struct {
	residuals residualTransfer
	directory string
}

// save has the others wait, so that nothing changes while the leader reads.
func (s *saver) save() (outcome error) {
	members := s.residuals.lockstep
	if !members.store.Elastic {
		return s.residuals.gather(s.write)
	}
	// An elastic checkpoint has no workers' residuals, since any worker may be lost with its own.
	s.residuals.byRank = [][]checkpoint.Feedback{{}}
	if members.leads() {
		outcome = s.write()
	}
	_, err := members.share(members.leader, outcome, nil)
	return err
}

func savedOptimizer(settings *optim.Settings) *checkpoint.Optimizer {
	if settings == nil {
		return nil
	}
	return &checkpoint.Optimizer{Class: settings.Class(), Settings: settings.Values()}
}

// keysInOrder needs no lock in a save or load: each key has its layout, and no call can add one.
func (s *Store) keysInOrder() []Key {
	return slices.SortedFunc(maps.Keys(s.keys), func(a, b Key) int { return cmp.Compare(s.keys[a].layout.ID, s.keys[b].layout.ID) })
}

func (s *saver) describe(keys []Key) (*checkpoint.Contents, error) {
	p := s.residuals.procedure
	contents := &checkpoint.Contents{Default: savedOptimizer(p.store.defaultSettings)}
	for _, key := range keys {
		known := p.store.keys[key]
		state, err := p.stream.Describe(known.layout)
		if err != nil {
			return nil, err
		}
		saved := checkpoint.Key{
			Named: key.Named, Name: key.Name, Number: key.Number, Spec: known.Spec, Optimizer: savedOptimizer(known.settings),
			StateClass: state.Class, Steps: state.Steps, Planes: snapshot.PlaneNames(state),
		}
		if known.Table != nil {
			saved.Table = &checkpoint.Table{Options: *state.Table, Rows: state.Stats.Rows, Candidates: state.Stats.Candidates}
			saved.Spec = saved.Table.Spec()
		}
		contents.Keys = append(contents.Keys, saved)
	}
	var err error
	contents.Compression, err = s.describeCompression()
	return contents, err
}

// describeCompression is nil if there is no codec, and none has left anything behind.
func (s *saver) describeCompression() (*checkpoint.Compression, error) {
	p := s.residuals.procedure
	chosen := &p.store.codecs
	saved := &checkpoint.Compression{Default: chosen.byDefault.Values(), Workers: s.residuals.byRank}
	inUse := chosen.byDefault != nil
	for _, key := range slices.SortedFunc(maps.Keys(chosen.byKey), func(a, b Key) int { return cmp.Compare(a.String(), b.String()) }) {
		saved.Codecs = append(saved.Codecs, checkpoint.Codec{KeyName: savedName(key), Parameters: chosen.byKey[key].Values()})
		inUse = inUse || chosen.byKey[key] != nil
	}
	// Servers carry nothing for a key that no worker has compressed.
	compressed := map[Key]bool{}
	for _, kept := range slices.Concat(saved.Workers...) {
		key, _ := feedbackKey(&kept)
		compressed[key] = true
	}
	if !inUse && len(compressed) == 0 {
		return nil, nil
	}
	for _, key := range slices.DeleteFunc(p.store.keysInOrder(), func(key Key) bool { return !compressed[key] }) {
		known := p.store.keys[key]
		chunks, present, err := p.stream.DescribeResiduals(known.layout)
		if err != nil {
			return nil, err
		}
		kept := describeFeedback(key, known, func(chunk int) (string, float64) { return chunks[chunk].Codec, chunks[chunk].Rate })
		if present {
			kept.Planes = []string{checkpoint.Residual}
		}
		if slices.ContainsFunc(kept.Runs, func(run checkpoint.Run) bool { return run.Codec != "" }) {
			saved.Servers = append(saved.Servers, kept)
		}
	}
	return saved, nil
}

func (s *saver) write() error {
	p := s.residuals.procedure
	if err := savers.check(p.store, s.directory); err != nil {
		return err
	}
	keys := slices.DeleteFunc(p.store.keysInOrder(), func(key Key) bool { return key.Reduced != "" })
	contents, err := s.describe(keys)
	if err != nil {
		return err
	}
	// Writing may take as long as it needs, but the wait for another job's save into the folder must end.
	ctx, cancel := context.WithCancelCause(p.ctx)
	defer cancel(nil)
	timeout := p.store.Node.Config.Timeout
	waiting := time.AfterFunc(timeout, func() {
		cancel(status.Errorf(status.Timeout, "save timed out after %v; use another folder, or raise the timeout (GRADWIRE_TIMEOUT)", timeout))
	})
	defer waiting.Stop()
	err = checkpoint.Save(ctx, s.directory, contents, func(index int, plane string, out io.Writer) error {
		waiting.Stop()
		switch holder, isFeedback := checkpoint.HolderOf(index); {
		case !isFeedback:
			return p.stream.Read(p.store.keys[keys[index]].layout, plane, contents.Keys[index].StateClass, out)
		case holder == checkpoint.Servers:
			return s.writeServerResiduals(contents.Compression.Servers, out)
		default:
			return s.residuals.write(holder, out)
		}
	})
	if err == nil {
		savers.saved(p.store, s.directory)
	}
	return err
}

func (s *saver) writeServerResiduals(all []checkpoint.Feedback, out io.Writer) (err error) {
	p := s.residuals.procedure
	for i := 0; err == nil && i < len(all); i++ {
		if key, _ := feedbackKey(&all[i]); len(all[i].Planes) > 0 {
			err = p.stream.ReadPlane(p.store.keys[key].layout, protocol.ResidualPlane, "", out)
		}
	}
	return err
}
