package protocol

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// Workers and readers hold their callers' arguments against a key's form alike. name is the key's, and verb the call's.

// ErrNotDense refuses a call on the whole of a table.
func ErrNotDense(name, verb string) error {
	return status.Errorf(status.Argument, "key %s is a table, which has no whole value to %s; use row_sparse_push and row_sparse_pull", name, verb)
}

// CheckOut checks the output of a pull.
func (f Form) CheckOut(name string, out tensor.Spec) error {
	if !out.Equal(f.Spec) {
		return status.Errorf(status.Argument, "out for key %s is %v, but the key holds %v", name, out, f.Spec)
	}
	return nil
}

// CheckRows checks a tensor of ids, and that of their rows.
func (f Form) CheckRows(name, verb string, ids, data tensor.Spec) error {
	if !f.HasRows() {
		return status.Errorf(status.Argument, "%s needs a table, or a 2-D key of 1 to %d columns, but key %s holds %v", verb, table.MaxWidth, name, f.Spec)
	}
	if ids.DType != tensor.Int64 {
		return status.Errorf(status.Argument, "the ids for key %s are %v; they must be int64", name, ids.DType)
	}
	last := len(data.Shape) - 1
	if data.DType != f.Spec.DType || last < 0 || data.Shape[last] != f.Spec.Shape[1] || !slices.Equal(data.Shape[:last], ids.Shape) {
		wanted := tensor.Spec{DType: f.Spec.DType, Shape: append(slices.Clone(ids.Shape), f.Spec.Shape[1])}
		return status.Errorf(status.Argument, "%s of key %s has rows of %v, but its ids and the key's width of %d need %v",
			verb, name, data, f.Width(), wanted)
	}
	return nil
}

// CheckIDs refuses an id outside the height of a key that has rows.
func (f Form) CheckIDs(name string, ids []int64) error {
	height := f.Spec.Shape[0]
	if f.Table != nil {
		height = f.Table.Height
		if height == 0 {
			return nil // The table takes any id.
		}
	}
	for _, id := range ids {
		if uint64(id) >= uint64(height) {
			return status.Errorf(status.Argument, "id %d is outside key %s, which has %d rows numbered from 0", id, name, height)
		}
	}
	return nil
}

// IsUserKey reports whether a name is an integer or a quoted string. A hidden key's is neither.
func IsUserKey(name string) bool {
	return name != "" && (name[0] == '"' || name[0] == '-' || '0' <= name[0] && name[0] <= '9')
}
