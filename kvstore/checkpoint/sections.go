package checkpoint

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
)

// The types of section. Only those that list keys may repeat.
const (
	denseType            = "dense"
	tablesType           = "tables"
	defaultOptimizerType = "default_optimizer"
	compressionType      = "compression"
)

var sectionDecoders = map[string]func(*catalog, []byte) error{
	denseType:            (*catalog).decodeDense,
	tablesType:           (*catalog).decodeTables,
	defaultOptimizerType: (*catalog).decodeDefaultOptimizer,
	compressionType:      (*catalog).decodeCompression,
}

type sectionHead struct {
	Type string `json:"type"`
}

type denseSection struct {
	sectionHead
	Keys []keyRecord `json:"keys"`
}

type defaultOptimizerSection struct {
	sectionHead
	Optimizer *Optimizer `json:"optimizer"`
}

// keyRecord is a Key on disk.
type keyRecord struct {
	KeyName
	Tensor string `json:"tensor"`
	Form
	Optimizer  *Optimizer `json:"optimizer,omitempty"`
	StateClass string     `json:"state_class,omitempty"`
	Steps      uint64     `json:"steps"`
	Planes     []string   `json:"planes"`
	Delta      *Delta     `json:"delta,omitempty"`
}

// catalog is what the sections say: the contents, and their names in the weights file.
type catalog struct {
	Contents
	tensorNames []string
	idsNames    []string // empty for dense keys
}

func newCatalog(contents *Contents) *catalog {
	names := nameTensors(contents.Keys)
	return &catalog{*contents, names, nameIDs(contents.Keys, names)}
}

// sectionKeys bounds a line of the list of keys.
const sectionKeys = 1024

// encode writes a section on each line. Keys of one type share a section while they follow each other.
func (c *catalog) encode(out io.Writer) (err error) {
	lines := json.NewEncoder(out)
	for next := 0; err == nil && next < len(c.Keys); {
		dense, tables := denseSection{sectionHead{denseType}, nil}, tablesSection{sectionHead{tablesType}, nil}
		isDense := c.Keys[next].Table == nil
		for end := min(next+sectionKeys, len(c.Keys)); next < end && (c.Keys[next].Table == nil) == isDense; next++ {
			record := recordOf(&c.Keys[next], c.tensorNames[next])
			if saved := c.Keys[next].Table; saved != nil {
				tables.Keys = append(tables.Keys, tableRecord{record, c.idsNames[next], saved.Options, saved.Candidates})
			} else {
				dense.Keys = append(dense.Keys, record)
			}
		}
		if isDense {
			err = lines.Encode(dense)
		} else {
			err = lines.Encode(tables)
		}
	}
	if err == nil && c.Default != nil {
		err = lines.Encode(defaultOptimizerSection{sectionHead{defaultOptimizerType}, c.Default})
	}
	if err == nil && c.Compression != nil {
		err = lines.Encode(compressionSection{sectionHead{compressionType}, *c.Compression})
	}
	return err
}

func (c *catalog) decodeSection(section json.RawMessage) error {
	var head sectionHead
	if err := json.Unmarshal(section, &head); err != nil {
		return malformed(err)
	}
	switch decode := sectionDecoders[head.Type]; {
	case decode == nil:
		return fmt.Errorf("it has a section of type %q, which this release cannot read; upgrade gradwire", head.Type)
	case head.Type == defaultOptimizerType && c.Default != nil, head.Type == compressionType && c.Compression != nil:
		return fmt.Errorf("it has an extra section of type %q", head.Type)
	default:
		return decode(c, section)
	}
}

// checkAll follows the last section. It covers the names in the state file too, which are made from the others.
func (c *catalog) checkAll() error {
	if err := c.check(); err != nil {
		return err
	}
	taken := make(map[string]bool, len(c.Keys))
	for i, name := range slices.Concat(c.tensorNames, c.idsNames) {
		if i >= len(c.Keys) && c.Keys[i-len(c.Keys)].Table == nil {
			continue
		}
		if taken[name] {
			return fmt.Errorf("two keys share the tensor %q", name)
		}
		taken[name] = true
	}
	return nil
}

func (c *catalog) add(record *keyRecord, saved *Table, idsName string) error {
	key, keyErr := record.Key()
	spec, specErr := record.Spec()
	if err := cmp.Or(keyErr, specErr); err != nil {
		return fmt.Errorf("the key of tensor %q: %w", record.Tensor, err)
	}
	key = Key{
		Named: key.Named, Name: key.Name, Number: key.Number, Spec: spec, Table: saved,
		Optimizer: record.Optimizer, StateClass: record.StateClass, Steps: record.Steps, Planes: record.Planes, Delta: record.Delta,
	}
	if last := len(c.Keys) - 1; last >= 0 {
		key.shareWith(&c.Keys[last])
	}
	c.Keys = append(c.Keys, key)
	c.tensorNames = append(c.tensorNames, record.Tensor)
	c.idsNames = append(c.idsNames, idsName)
	return nil
}

// shareWith keeps one copy of what a run of keys has in common, which would otherwise be most of a reader's memory.
func (k *Key) shareWith(other *Key) {
	if a, b := k.Optimizer, other.Optimizer; a != nil && b != nil && a.Class == b.Class && maps.Equal(a.Settings, b.Settings) {
		k.Optimizer = b
	}
	if slices.Equal(k.Planes, other.Planes) {
		k.Planes = other.Planes
	}
}

func (c *catalog) decodeDense(text []byte) error {
	var section denseSection
	if err := decodeStrictly(text, &section); err != nil {
		return err
	}
	for _, record := range section.Keys {
		if err := c.add(&record, nil, ""); err != nil {
			return err
		}
	}
	return nil
}

func (c *catalog) decodeDefaultOptimizer(text []byte) error {
	var section defaultOptimizerSection
	err := decodeStrictly(text, &section)
	c.Default = section.Optimizer
	return err
}

func recordOf(key *Key, tensorName string) keyRecord {
	return keyRecord{
		KeyName: NameOf(key.Named, key.Name, key.Number), Tensor: tensorName, Form: FormOf(key.Spec),
		Optimizer: key.Optimizer, StateClass: key.StateClass, Steps: key.Steps, Planes: key.Planes, Delta: key.Delta,
	}
}
