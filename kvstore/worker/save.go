package worker

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/snapshot"
)

// Save writes a checkpoint. Every member calls it, and the leader's directory counts.
func (s *Store) Save(directory string) (*node.Task, error) { return s.save(directory, false) }

// SaveIncremental writes only what has changed, if the directory's checkpoint is one of this store's latest.
func (s *Store) SaveIncremental(directory string) (*node.Task, error) { return s.save(directory, true) }

func (s *Store) save(directory string, incremental bool) (*node.Task, error) {
	return s.runExclusive(verbSave, func(p *procedure) error {
		return together(p, func(members *lockstep) error {
			saving := newSaver(members, directory, incremental)
			if goesOn, err := saving.pause(false); !goesOn {
				return err
			}
			saving.leaveProcedure(p.ctx)
			return saving.finish()
		})
	})
}

// saver is one member's part in a save. Only the leader has a draft.
type saver struct {
	residuals   residualTransfer
	directory   string
	incremental bool

	snapshot.Saver
	mark uint64 // of the snapshot
	// cancel ends the leader's work on the draft. Until detach is called, so does cancelling the procedure.
	cancel context.CancelCauseFunc
	detach func() bool
}

func newSaver(members *lockstep, directory string, incremental bool) *saver {
	return &saver{residuals: residualTransfer{lockstep: members}, directory: directory, incremental: incremental}
}

// pause is the part of a save during which every member waits. If the leader's call is brief, the save goes on after that.
func (s *saver) pause(brief bool) (goesOn bool, err error) {
	members := s.residuals.lockstep
	err = s.lead(func() error {
		// A departure closes rounds, which some parts would take into the snapshot and others not.
		err := members.undisturbed(s.fix, func() { s.close(nil) })
		if err == nil && !brief {
			err = s.writeWhilePaused()
		}
		if err != nil || !brief {
			s.close(err)
		}
		return err
	})
	var shared *wire.Reader
	if err == nil {
		shared, err = members.share(members.leader, nil, wire.Fields(nil).Int(int(s.mark)).Bool(brief))
	}
	if err != nil {
		s.close(err)
		return false, err
	}
	s.mark = uint64(shared.Int(math.MaxInt))
	return shared.Bool(), nil
}

// lead runs work on the leader. The others wait for its outcome, so that nothing changes meanwhile.
func (s *saver) lead(work func() error) (outcome error) {
	members := s.residuals.lockstep
	if !members.store.Elastic {
		return s.residuals.gather(work)
	}
	// An elastic checkpoint has no workers' residuals, since any worker may be lost with its own.
	s.residuals.byRank = [][]checkpoint.Feedback{{}}
	if members.leads() {
		outcome = work()
	}
	_, err := members.share(members.leader, outcome, nil)
	return err
}

// fix does all that needs the store to stand still. Residuals have no snapshot, so it writes those.
func (s *saver) fix() error {
	p := s.residuals.procedure
	if err := savers.check(p.store, s.directory); err != nil {
		return err
	}
	if err := s.describe(); err != nil {
		return err
	}
	if err := s.begin(); err != nil {
		return err
	}
	savers.saved(p.store, s.directory)
	err := s.Draft.WriteFeedback(s.Contents.Compression, func(holder int, out io.Writer) error {
		if holder == checkpoint.Servers {
			return s.writeServerResiduals(s.Contents.Compression.Servers, out)
		}
		return s.residuals.write(holder, out)
	})
	if err != nil {
		return err
	}
	return s.hold()
}

func (s *saver) begin() (err error) {
	p := s.residuals.procedure
	ctx, cancel := context.WithCancelCause(context.Background())
	s.cancel, s.detach = cancel, context.AfterFunc(p.ctx, func() { cancel(nil) })
	// Writing may take as long as it needs, but the wait for another job's save into the folder must end.
	timeout := p.store.Node.Config.Timeout
	waiting := time.AfterFunc(timeout, func() {
		cancel(status.Errorf(status.Timeout, "save timed out after %v; use another folder, or raise the timeout (GRADWIRE_TIMEOUT)", timeout))
	})
	defer waiting.Stop()
	s.Servers = p
	s.Draft, err = checkpoint.Begin(checkpoint.WithProgress(ctx, func() { s.residuals.keepAlive() }), s.directory)
	return err
}

func (s *saver) hold() error {
	s.mark = s.Draft.Mark()
	return s.Hold(s.incremental)
}

// writeWhilePaused takes a new snapshot if servers have lost the last, which finds the store as it was.
func (s *saver) writeWhilePaused() error {
	const mostSnapshots = 16
	for taken := 1; ; taken++ {
		if err := s.Write(); !errors.Is(err, snapshot.ErrLost) || taken == mostSnapshots {
			return err
		}
		s.Draft.Restart()
		if err := s.residuals.undisturbed(s.hold, s.Draft.Restart); err != nil {
			return err
		}
	}
}

// close may be called on any member, and again.
func (s *saver) close(outcome error) {
	if s.Draft != nil {
		s.Draft.Close()
		s.Draft = nil
		if outcome != nil {
			s.release()
		}
	}
	if s.cancel != nil {
		s.detach()
		s.cancel(nil)
	}
}

// release frees the snapshot of a save that has failed.
func (s *saver) release() {
	p, request := s.residuals.procedure, &protocol.ReleaseSnapshot{Mark: s.mark}
	_ = p.locked(func() error { // A store that has failed has no snapshot.
		for _, key := range p.store.userKeys {
			for part := 0; s.mark != 0 && key.usable() && part < len(key.channels); part++ {
				key.channels[part].post(request)
			}
		}
		return nil
	})
}

// keysInOrder needs no lock in a save or load: each key has its layout, and no call can add one.
func (s *Store) keysInOrder() []Key {
	type numbered struct {
		id  uint32
		key Key
	}
	all := make([]numbered, 0, len(s.keys))
	for key, known := range s.keys {
		all = append(all, numbered{known.layout.ID, key})
	}
	slices.SortFunc(all, func(a, b numbered) int { return cmp.Compare(a.id, b.id) })
	keys := make([]Key, len(all))
	for i := range all {
		keys[i] = all[i].key
	}
	return keys
}

// describe notes what only workers know of the store.
func (s *saver) describe() (err error) {
	store := s.residuals.store
	optimizers := map[*optim.Settings]*checkpoint.Optimizer{nil: nil}
	saved := func(settings *optim.Settings) *checkpoint.Optimizer {
		if _, found := optimizers[settings]; !found {
			optimizers[settings] = &checkpoint.Optimizer{Class: settings.Class(), Settings: settings.Values()}
		}
		return optimizers[settings]
	}
	s.Contents = &checkpoint.Contents{Default: saved(store.defaultSettings), Keys: make([]checkpoint.Key, 0, len(store.keys))}
	s.Keys = make([]*protocol.Layout, 0, len(store.keys))
	for _, key := range store.keysInOrder() {
		if known := store.keys[key]; key.Reduced == "" {
			s.Keys = append(s.Keys, known.layout)
			s.Contents.Keys = append(s.Contents.Keys, checkpoint.Key{
				Named: key.Named, Name: key.Name, Number: key.Number, Spec: known.Spec, Optimizer: saved(known.settings),
			})
		}
		s.residuals.keepAlive()
	}
	s.Contents.Compression, err = s.describeCompression()
	return err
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

func (s *saver) writeServerResiduals(all []checkpoint.Feedback, out io.Writer) (err error) {
	p := s.residuals.procedure
	for i := 0; err == nil && i < len(all); i++ {
		if key, _ := feedbackKey(&all[i]); len(all[i].Planes) > 0 {
			err = p.stream.ReadPlane(p.store.keys[key].layout, protocol.ResidualPlane, "", out)
		}
	}
	return err
}
