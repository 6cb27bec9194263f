package checkpoint

import (
	"cmp"
	"encoding/json"
	"fmt"
)

// The types of section. A manifest has at most one of each.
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

func (c *catalog) encode() ([]json.RawMessage, error) {
	dense, tables := denseSection{sectionHead{denseType}, []keyRecord{}}, tablesSection{sectionHead{tablesType}, nil}
	for i := range c.Keys {
		record := recordOf(&c.Keys[i], c.tensorNames[i])
		if saved := c.Keys[i].Table; saved != nil {
			tables.Keys = append(tables.Keys, tableRecord{record, c.idsNames[i], saved.Options, saved.Candidates})
		} else {
			dense.Keys = append(dense.Keys, record)
		}
	}
	sections := []any{dense}
	// A release that knows nothing of tables can open whatever has none.
	if tables.Keys != nil {
		sections = append(sections, tables)
	}
	if c.Default != nil {
		sections = append(sections, defaultOptimizerSection{sectionHead{defaultOptimizerType}, c.Default})
	}
	if c.Compression != nil {
		sections = append(sections, compressionSection{sectionHead{compressionType}, *c.Compression})
	}
	encoded := make([]json.RawMessage, len(sections))
	for i, section := range sections {
		var err error
		if encoded[i], err = json.Marshal(section); err != nil {
			return nil, err
		}
	}
	return encoded, nil
}

// decodeCatalog takes the sections of a manifest that decodeManifest accepted.
func decodeCatalog(sections []json.RawMessage) (*catalog, error) {
	decoded, seen := &catalog{}, map[string]bool{}
	for _, section := range sections {
		var head sectionHead
		if err := json.Unmarshal(section, &head); err != nil {
			return nil, malformed(err)
		}
		decode := sectionDecoders[head.Type]
		if decode == nil || seen[head.Type] {
			return nil, fmt.Errorf("it has an extra section of type %q", head.Type)
		}
		seen[head.Type] = true
		if err := decode(decoded, section); err != nil {
			return nil, err
		}
	}
	if err := decoded.check(); err != nil {
		return nil, err
	}
	return decoded, decoded.checkNames()
}

// checkNames covers the state file too, whose names are made from these.
func (c *catalog) checkNames() error {
	taken := make(map[string]bool, len(c.Keys))
	for _, entry := range c.entries()[weightsFile] {
		if taken[entry.name] {
			return fmt.Errorf("two keys share the tensor %q", entry.name)
		}
		taken[entry.name] = true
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
		Optimizer: record.Optimizer, StateClass: record.StateClass, Steps: record.Steps, Planes: record.Planes,
	}
	c.Keys = append(c.Keys, key)
	c.tensorNames = append(c.tensorNames, record.Tensor)
	c.idsNames = append(c.idsNames, idsName)
	return nil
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
		Optimizer: key.Optimizer, StateClass: key.StateClass, Steps: key.Steps, Planes: key.Planes,
	}
}
