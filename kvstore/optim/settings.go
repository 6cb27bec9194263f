// Package optim is the arithmetic of the optimizers that servers run. It has no I/O and keeps no state of its own.
//
// Names, defaults and formulas are those of torch.optim. An element's result has the same bits on every CPU, NaN
// payloads aside, and however its tensor is cut into chunks.
package optim

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
)

// Settings is a class of optimizer and its hyperparameters. It is immutable, and so safe for concurrent use.
type Settings struct {
	class   *class
	values  map[string]float64
	encoded []byte
	rule    rule
	// scale is rescale_grad, negated by maximize.
	scale           float64
	maxNorm         float64
	average, frozen bool
}

// New checks values, in which a flag is 0 or 1, and fills in the defaults of class.
func New(class string, values map[string]float64) (*Settings, error) {
	found, err := findClass(class)
	if err != nil {
		return nil, err
	}
	filled, err := found.fill(values)
	if err != nil {
		return nil, err
	}
	rule, err := found.newRule(filled)
	if err != nil {
		return nil, err
	}
	settings := &Settings{
		class: found, values: filled, encoded: encode(found, filled), rule: rule,
		scale: filled["rescale_grad"], average: filled["average"] != 0, frozen: filled["lr"] == 0 && !found.coasts,
		maxNorm: filled["max_grad_norm"],
	}
	if filled["maximize"] != 0 {
		settings.scale = -settings.scale
	}
	return settings, nil
}

// WithLearningRate returns a copy with another lr. A rate of 0 leaves weights as they are, unless the class coasts.
func (s *Settings) WithLearningRate(rate float64) (*Settings, error) {
	values := s.Values()
	values["lr"] = rate
	return New(s.class.name, values)
}

// Class is the name that New was given.
func (s *Settings) Class() string { return s.class.name }

// Values returns a copy of every setting, defaults included. All are finite.
func (s *Settings) Values() map[string]float64 { return maps.Clone(s.values) }

// Slots has bit i set if these settings use state slot i.
func (s *Settings) Slots() uint8 { return s.rule.slots() }

// InitialState is what each element of a slot holds before its first update. A caller that fills new state with it
// need not set Update.Fresh, though SGD then dampens the first gradient too.
func (s *Settings) InitialState(slot int) float64 {
	if slot != 0 {
		return 0
	}
	return s.values["initial_accumulator_value"]
}

// String shows lr and whatever is not a default, as in "sgd(lr=0.1, momentum=0.9)".
func (s *Settings) String() string {
	var shown []string
	for _, setting := range s.class.settings {
		switch value := s.values[setting.name]; {
		case value == setting.byDefault && setting.name != "lr":
		case setting.domain == flag:
			shown = append(shown, fmt.Sprintf("%s=%t", setting.name, value != 0))
		default:
			shown = append(shown, fmt.Sprintf("%s=%g", setting.name, value))
		}
	}
	return s.class.name + "(" + strings.Join(shown, ", ") + ")"
}

// fill returns a value for each of the class's settings.
func (c *class) fill(given map[string]float64) (map[string]float64, error) {
	filled := make(map[string]float64, len(c.settings))
	for _, setting := range c.settings {
		value, isGiven := given[setting.name]
		if !isGiven {
			value = setting.byDefault
		}
		if !setting.domain.contains(value) {
			return nil, status.Errorf(status.Argument, "%s's %s must be %s, not %g",
				c.name, setting.name, setting.domain.description, value)
		}
		if value == 0 {
			value = 0 // -0 equals 0, so it must encode alike.
		}
		filled[setting.name] = value
	}
	for _, name := range slices.Sorted(maps.Keys(given)) {
		if _, known := filled[name]; !known {
			return nil, c.unknownSetting(name)
		}
	}
	return filled, nil
}

func (c *class) unknownSetting(name string) error {
	var names []string
	for _, setting := range c.settings {
		names = append(names, setting.name)
	}
	return status.Errorf(status.Argument, "%s has no setting %.64q: its settings are %s",
		c.name, name, strings.Join(names, ", "))
}

// ClassOf is empty for no optimizer.
func ClassOf(settings *Settings) string {
	if settings == nil {
		return ""
	}
	return settings.Class()
}
