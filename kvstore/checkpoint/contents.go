// Package checkpoint is the file format of a saved store, which docs/checkpoints.md describes.
// It moves bytes between files and its caller, and knows nothing of workers or servers.
//
// Invariants:
//   - A folder holds the earlier checkpoint or the new one, whole, wherever a save fails or is killed.
//   - A file's place for every plane is fixed before any is written, so many processes can fill it at once.
//   - Nothing is written that would not open, and Open verifies every byte before its caller sees any.
//   - A field or section that this release does not know is an error, since skipping it would lose state silently.
package checkpoint

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/optim"
)

// A plane is one of a key's arrays. The others are named after the optimizer's slots.
const (
	Value  = "value"
	Master = "master" // the float32 weights of a 16-bit key
)

// Optimizer is a class and its settings, as optim.New takes them.
type Optimizer struct {
	Class    string             `json:"class"`
	Settings map[string]float64 `json:"settings"`
}

// Key describes one stored key: a string if Named, and else an integer.
type Key struct {
	Named  bool
	Name   string
	Number int64
	Spec   tensor.Spec
	// Optimizer is the one in force, or nil.
	Optimizer *Optimizer
	// StateClass made the state, and is empty if there is none. It differs from Optimizer's
	// class when that was changed after the last push.
	StateClass string
	Steps      uint64
	// Planes is Value, then Master if there is one, then slot names.
	Planes []string
	// Table is nil for a dense key.
	Table *Table
	// Delta is nil if the save has the whole key.
	Delta *Delta
}

// Contents is everything in a checkpoint but the planes' bytes.
type Contents struct {
	Keys []Key
	// Default is the optimizer for future keys, or nil.
	Default *Optimizer
	// Compression is nil for a store that has none.
	Compression *Compression
}

// Label is the key as users write it, which tells 3 from "3".
func (k *Key) Label() string {
	if k.Named {
		return strconv.Quote(k.Name)
	}
	return strconv.FormatInt(k.Number, 10)
}

// SlotShape is the shape of a class's state for weights of the given shape.
func SlotShape(class string, weights []int64) []int64 {
	if optim.RowWise(class) && len(weights) > 0 {
		return weights[:len(weights)-1]
	}
	return weights
}

// Entries is how many rows, candidates and removed ids a save has of a table, or of a delta.
func (k *Key) Entries() (rows, candidates, removed int64) {
	if k.Delta != nil {
		return k.Delta.Rows, k.Delta.Candidates, k.Delta.Removed
	}
	if k.Table != nil {
		return k.Table.Rows, k.Table.Candidates, 0
	}
	return 0, 0, 0
}

// PlaneSpec is that of a plane's tensor, which for a delta has only the rows that changed.
func (k *Key) PlaneSpec(plane string) tensor.Spec {
	rows, candidates, removed := k.Entries()
	shape := k.Spec.Shape
	if k.Delta != nil {
		shape = []int64{0, 0} // A key of any shape may be unchanged.
	}
	if k.Delta != nil && rows > 0 {
		shape = []int64{rows, k.Spec.Shape[1]}
	}
	switch plane {
	case Value:
		return tensor.Spec{DType: k.Spec.DType, Shape: shape}
	case Master:
		return tensor.Spec{DType: k.Spec.DType.Accumulator(), Shape: shape}
	case IDs, Ages:
		return indexSpec(rows)
	case CandidateIDs, CandidateCounts, CandidateAges:
		return indexSpec(candidates)
	case RemovedIDs:
		return indexSpec(removed)
	}
	return tensor.Spec{DType: k.Spec.DType.Accumulator(), Shape: SlotShape(k.StateClass, shape)}
}

// allPlanes includes those that every table or delta has.
func (k *Key) allPlanes() []string {
	switch {
	case k.Table != nil && k.Delta != nil:
		return slices.Concat(k.Planes, tablePlanes, []string{RemovedIDs})
	case k.Table != nil:
		return slices.Concat(k.Planes, tablePlanes)
	case k.Delta != nil:
		return slices.Concat(k.Planes, []string{IDs})
	}
	return k.Planes
}

// check runs on saving as well as on opening, so that nothing is written that would not open.
func (c *Contents) check() error {
	if err := c.Default.check(); err != nil {
		return fmt.Errorf("the default optimizer: %w", err)
	}
	seen := make(map[string]bool, len(c.Keys))
	for i := range c.Keys {
		key := &c.Keys[i]
		label := key.Label()
		if seen[label] {
			return fmt.Errorf("key %s appears twice", label)
		}
		seen[label] = true
		err := key.check()
		if i == 0 || key.Optimizer != c.Keys[i-1].Optimizer {
			err = cmp.Or(err, key.Optimizer.check())
		}
		if err != nil {
			return fmt.Errorf("key %s: %w", label, err)
		}
	}
	return c.Compression.check(c.Keys)
}

func (o *Optimizer) check() error {
	if o == nil {
		return nil
	}
	_, err := optim.New(o.Class, o.Settings)
	return err
}

func (k *Key) check() error {
	if err := k.Spec.Check(); err != nil {
		return err
	}
	if err := k.Table.check(k); err != nil {
		return err
	}
	if err := k.Delta.check(k); err != nil {
		return err
	}
	if k.Steps > math.MaxInt64 {
		return fmt.Errorf("its step count of %d is out of range", k.Steps)
	}
	if k.StateClass != "" && optim.SlotNames(k.StateClass) == nil {
		return fmt.Errorf("its state is of the unknown optimizer class %q", k.StateClass)
	}
	return k.checkPlanes()
}

func (k *Key) checkPlanes() error {
	if len(k.Planes) == 0 || k.Planes[0] != Value {
		return fmt.Errorf("its planes do not start with %q", Value)
	}
	slots := k.Planes[1:]
	if len(slots) > 0 && !k.Spec.DType.IsFloat() {
		return fmt.Errorf("it is %v, so it cannot have optimizer state", k.Spec.DType)
	}
	if len(slots) > 0 && slots[0] == Master {
		if !k.Spec.DType.IsHalf() || k.Table != nil {
			return errors.New("it has master weights, but is not a 16-bit float or is a table")
		}
		slots = slots[1:]
	}
	for i, slot := range slots {
		if !slices.Contains(optim.SlotNames(k.StateClass), slot) {
			return fmt.Errorf("the optimizer class %q has no state called %q", k.StateClass, slot)
		}
		if slices.Contains(slots[:i], slot) {
			return fmt.Errorf("its plane %q appears twice", slot)
		}
	}
	return nil
}
