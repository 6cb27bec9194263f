package worker

import (
	"cmp"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// chosen resolves a list of keys, where nil means all.
func (s *Store) chosen(keys []Key) ([]*entry, error) {
	if err := s.checkKeyed(); err != nil || keys == nil {
		return s.userKeys, err
	}
	entries := make([]*entry, len(keys))
	for i, key := range keys {
		var err error
		if entries[i], err = s.entry(key); err != nil {
			return nil, err
		}
	}
	return entries, nil
}

func (e *entry) checkOptimizable(settings *optim.Settings) error {
	if settings != nil && !e.Spec.DType.IsFloat() {
		return status.Errorf(status.Argument, "key %s holds %v, and %s updates floats only; set that key's optimizer to none",
			e.name, e.Spec.DType, settings.Class())
	}
	if settings != nil && optim.RowWise(settings.Class()) && !e.HasRows() {
		return status.Errorf(status.Argument, "key %s holds %v, and %s needs a table, or a 2-D key of 1 to %d columns; give that key another optimizer",
			e.name, e.Spec, settings.Class(), table.MaxWidth)
	}
	return e.store.checkClipping(settings)
}

func (s *Store) checkClipping(settings *optim.Settings) error {
	if settings.Clips() && s.async() {
		return status.Errorf(status.Argument, "max_grad_norm clips the sum of a round, and %q has no rounds; "+
			"each worker has the whole of its own gradient there, so clip that before pushing it", DistAsync)
	}
	return nil
}

func (e *entry) setOptimizer(settings *optim.Settings) {
	changed := optim.ClassOf(settings) != optim.ClassOf(e.settings)
	e.settings = settings
	e.noteSettings()
	if changed {
		e.classChanges++
		e.announceClass()
	}
}

// announceClass tells an asynchronous store's servers which optimizer this worker has. They have no rounds in which
// to compare pushes, and must not add another worker's gradient to the weights merely because it came first.
func (e *entry) announceClass() {
	if !e.async() || e.classChanges == 0 || !e.usable() {
		return
	}
	e.postToEveryPart(&protocol.SetClass{Class: optim.ClassOf(e.settings), Changes: e.classChanges})
}

// SetOptimizer applies from each key's next push. Nil settings remove it. Nil keys are all, present and future.
func (s *Store) SetOptimizer(settings *optim.Settings, keys []Key) error {
	return s.locked(func() error {
		entries, err := s.chosen(keys)
		err = cmp.Or(err, s.checkClipping(settings))
		for i := 0; err == nil && keys != nil && i < len(entries); i++ {
			err = entries[i].checkOptimizable(settings)
		}
		if err != nil {
			return err
		}
		for _, key := range entries {
			key.setOptimizer(settings)
		}
		if keys == nil {
			s.defaultSettings = settings
		}
		s.measure()
		return nil
	})
}

// SetLearningRate changes the keys' optimizers, or none of them. Nil keys are all that have one, present and future.
func (s *Store) SetLearningRate(rate float64, keys []Key) error {
	return s.locked(func() error {
		entries, err := s.chosen(keys)
		if err != nil {
			return err
		}
		var targets []**optim.Settings
		if keys == nil && s.defaultSettings != nil {
			targets = append(targets, &s.defaultSettings)
		}
		for _, key := range entries {
			if key.settings != nil {
				targets = append(targets, &key.settings)
			} else if keys != nil {
				return status.Errorf(status.Argument, "key %s has no optimizer; call set_optimizer for it first", key.name)
			}
		}
		if keys == nil && len(targets) == 0 {
			return status.Errorf(status.Argument, "%s has no optimizer; call set_optimizer first", s.Label)
		}
		return changeLearningRate(targets, rate)
	})
}

// changeLearningRate keeps keys that share their settings sharing them.
func changeLearningRate(targets []**optim.Settings, rate float64) (err error) {
	changed := map[*optim.Settings]*optim.Settings{}
	for _, target := range targets {
		if changed[*target] == nil {
			if changed[*target], err = (*target).WithLearningRate(rate); err != nil {
				return err
			}
		}
	}
	for _, target := range targets {
		if next := changed[*target]; next != nil { // nil for a key that is listed twice
			*target = next
		}
	}
	return nil
}

// Optimizer is the one in force for a key, or for future keys if key is nil. It is nil if there is none.
func (s *Store) Optimizer(key *Key) (settings *optim.Settings, err error) {
	err = s.locked(func() error {
		if key == nil {
			settings = s.defaultSettings
			return nil
		}
		known, err := s.entry(*key)
		if err == nil {
			settings = known.settings
		}
		return err
	})
	return settings, err
}
