package kvstore

import (
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/table"
)

// chosen resolves a list of keys, where nil means all.
func (s *Store) chosen(keys []Key) ([]*entry, error) {
	if err := s.checkKeyed(); err != nil || keys == nil {
		return slices.DeleteFunc(slices.Collect(maps.Values(s.keys)), func(key *entry) bool { return key.reduction }), err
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
	if settings != nil && !e.spec.DType.IsFloat() {
		return status.Errorf(status.Argument, "key %s holds %v, and %s updates floats only; set that key's optimizer to none",
			e.name, e.spec.DType, settings.Class())
	}
	if settings != nil && optim.RowWise(settings.Class()) && !protocol.HasRows(e.spec) {
		return status.Errorf(status.Argument, "key %s holds %v, and %s needs a table, or a 2-D key of 1 to %d columns; give that key another optimizer",
			e.name, e.spec, settings.Class(), table.MaxWidth)
	}
	return nil
}

// SetOptimizer applies from each key's next push. Nil settings remove it. Nil keys are all, present and future.
func (s *Store) SetOptimizer(settings *optim.Settings, keys []Key) error {
	return s.locked(func() error {
		entries, err := s.chosen(keys)
		for i := 0; err == nil && keys != nil && i < len(entries); i++ {
			err = entries[i].checkOptimizable(settings)
		}
		if err != nil {
			return err
		}
		for _, key := range entries {
			key.settings = settings
		}
		if keys == nil {
			s.defaultSettings = settings
		}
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
		if settings = s.defaultSettings; key == nil {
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
