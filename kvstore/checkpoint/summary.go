package checkpoint

import "github.com/gradwire/gradwire/kvstore/storage/table"

// Summary is what `gradwire inspect` shows.
type Summary struct {
	Version     int               `json:"version"`
	Files       int               `json:"files"`
	Bytes       int64             `json:"bytes"`
	Deltas      int               `json:"deltas"`
	Default     *Optimizer        `json:"default_optimizer"`
	Compression map[string]string `json:"compression"`
	Keys        []KeySummary      `json:"keys"`
}

// KeySummary has a table's rows as the first dimension of its shape.
type KeySummary struct {
	KeyName
	DType      string      `json:"dtype"`
	Shape      []int64     `json:"shape"`
	Optimizer  *Optimizer  `json:"optimizer"`
	Steps      uint64      `json:"steps"`
	Planes     []string    `json:"planes"`
	Table      *table.Spec `json:"table,omitempty"`
	Candidates int64       `json:"candidates,omitempty"`
}

// Summary describes the checkpoint as a load would leave it.
func (r *Reader) Summary() Summary {
	summary := Summary{
		Version: r.manifest.Version, Files: 1 + len(r.manifest.names()), Deltas: len(r.layers) - 1,
		Default: r.Contents.Default, Keys: make([]KeySummary, len(r.Contents.Keys)),
	}
	for _, files := range r.manifest.layers() {
		summary.Bytes += files.bytes()
	}
	if saved := r.Contents.Compression; saved != nil {
		summary.Compression = saved.Default
	}
	for i, key := range r.Contents.Keys {
		summary.Keys[i] = KeySummary{
			KeyName: NameOf(key.Named, key.Name, key.Number), DType: key.Spec.DType.String(), Shape: shapeOf(key.Spec),
			Optimizer: key.Optimizer, Steps: key.Steps, Planes: key.Planes,
		}
		if key.Table != nil {
			summary.Keys[i].Table = &key.Table.Options
			summary.Keys[i].Candidates = key.Table.Candidates
		}
	}
	return summary
}
