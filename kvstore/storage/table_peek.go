package storage

import (
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// Peek is ReadRows for an outsider. While it returns false, it is called again whenever one of the disk's transfers ends.
func (t *Table) Peek(p *table.Peek, ids []int64, into []byte) bool {
	return t.rows.Peek(p, ids, tensor.View[float32](into))
}
