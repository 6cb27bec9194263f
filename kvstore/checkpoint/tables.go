package checkpoint

import (
	"errors"
	"fmt"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// Every table has these int64 planes, beside those that its Key lists. The first two have an element for each
// row, in the rows' order, and the others one for each id that awaits admission.
const (
	IDs             = "ids"
	Ages            = "ages" // rounds since the last push
	CandidateIDs    = "candidate_ids"
	CandidateCounts = "candidate_counts"
	CandidateAges   = "candidate_ages"
)

var tablePlanes = []string{IDs, Ages, CandidateIDs, CandidateCounts, CandidateAges}

// Table is what a hash table has that a dense key lacks.
type Table struct {
	Options          table.Spec
	Rows, Candidates int64
}

// Spec is that of the table's Key: its rows, stacked in no particular order.
func (t *Table) Spec() tensor.Spec {
	return tensor.Spec{DType: t.Options.DType.DType(), Shape: []int64{t.Rows, int64(t.Options.Dim)}}
}

func indexSpec(count int64) tensor.Spec {
	return tensor.Spec{DType: tensor.Int64, Shape: []int64{count}}
}

func (t *Table) check(of *Key) error {
	if t == nil {
		return nil
	}
	if err := t.Options.Check(); err != nil {
		return err
	}
	if !of.Spec.Equal(t.Spec()) {
		return fmt.Errorf("it is %v, but its table's rows are %v", of.Spec, t.Spec())
	}
	return errors.Join(indexSpec(t.Rows).Check(), indexSpec(t.Candidates).Check())
}

type tablesSection struct {
	sectionHead
	Keys []tableRecord `json:"keys"`
}

type tableRecord struct {
	keyRecord
	IDsTensor  string     `json:"ids_tensor"`
	Options    table.Spec `json:"options"`
	Candidates int64      `json:"candidates"`
}

func (c *catalog) decodeTables(text []byte) error {
	var section tablesSection
	if err := decodeStrictly(text, &section); err != nil {
		return err
	}
	for _, record := range section.Keys {
		if len(record.Shape) != 2 {
			return fmt.Errorf("the table of tensor %q does not have two dimensions", record.Tensor)
		}
		saved := &Table{Options: record.Options, Rows: record.Shape[0], Candidates: record.Candidates}
		if err := c.add(&record.keyRecord, saved, record.IDsTensor); err != nil {
			return err
		}
	}
	return nil
}
