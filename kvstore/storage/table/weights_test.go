package table

import "github.com/gradwire/gradwire/core/base/tensor"

// Weights is Stored for a float32 table.
func (t *Table) Weights(slot int32) []float32 { return tensor.View[float32](t.Stored(slot)) }
