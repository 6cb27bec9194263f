package checkpoint

import (
	"bytes"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

func tableKey(name string, saved Table, class string, slots ...string) Key {
	return Key{
		Named: true, Name: name, Spec: saved.Spec(), Table: &saved, StateClass: class, Steps: 7,
		Planes: append([]string{Value}, slots...),
	}
}

// withTables has a dense key that takes the natural name of a table's ids.
func withTables() *Contents {
	rowWise := plain("items/ids", spec(tensor.BFloat16, 2, 5, 3))
	rowWise.StateClass, rowWise.Planes = "rowwise_adagrad", []string{Value, Master, "sum"}
	return &Contents{Keys: []Key{
		rowWise,
		tableKey("items", Table{table.Spec{Dim: 3, Seed: 1<<64 - 1, AdmitAfter: 2}, 5, 4}, "sparse_adam", "exp_avg", "exp_avg_sq"),
		tableKey("users", Table{table.Spec{Dim: 2}, 6, 0}, "rowwise_adagrad", "sum"),
		tableKey("unused", Table{table.Spec{Dim: 1}, 0, 0}, ""),
	}}
}

func TestTablesAreOrdinaryTensors(t *testing.T) {
	directory, contents := folder(t.TempDir()), withTables()
	must(t, save(string(directory), contents))
	wantHolds(t, directory, contents)
	for kind, shapes := range map[string]map[string][]int64{
		weightsRole: {"items/ids": {2, 5, 3}, "items": {5, 3}, "items/ids#1": {5}, "users/ids": {6}, "unused": {0, 1}},
		stateRole: {
			"items/ids/master": {2, 5, 3}, "items/ids/sum": {2, 5}, "items/exp_avg": {5, 3}, "items/ages": {5},
			"items/candidate_counts": {4}, "users/sum": {6},
		},
	} {
		data := directory.read(t, directory.nameOf(kind))
		header, _, err := readHeader(bytes.NewReader(data), int64(len(data)))
		must(t, err)
		for name, want := range shapes {
			if got := header[name].Shape; !slices.Equal(got, want) {
				t.Errorf("tensor %q has the shape %v, want %v", name, got, want)
			}
		}
	}
}

func TestTableRecordsAreChecked(t *testing.T) {
	directory := folder(t.TempDir())
	must(t, save(string(directory), withTables()))
	directory.wantEditsRefused(t, [][3]string{
		{`"dim":3`, `"dim":4`, "its table's rows are"},
		{`"dim":3`, `"dim":0`, "dim"},
		{`"dim":3`, `"dim":3,"decay":1`, `unknown field "decay"`},
		{`[5,3]`, `[15]`, "two dimensions"},
		{`"candidates":4`, `"candidates":-4`, `key "items"`},
		{`"candidates":4`, `"candidates":5`, "is not int64 (5,)"},
		{`"ids_tensor":"users/ids"`, `"ids_tensor":"items"`, "share the tensor"},
		{`"name":"users"`, `"name":"items/ids"`, "appears twice"},
		{`"master","sum"`, `"master","ages"`, "has no state called"},
	})
}
