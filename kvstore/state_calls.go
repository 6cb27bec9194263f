package kvstore

import (
	"slices"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/table"
)

// StateInfo says what the servers keep for a key.
type StateInfo struct {
	Class  string   `json:"class"`
	Steps  uint64   `json:"steps"`
	Planes []string `json:"planes"`
}

// TableInfo is a table's options, and its counts over all servers.
type TableInfo struct {
	Options table.Spec `json:"options"`
	table.Stats
}

// Planes are named arrays of a dense key.
type Planes struct {
	Names   []string
	Tensors []tensor.Tensor
}

// loan is what remains of a caller's plane. It is touched only under the lock, and only while the store
// is usable: a close gives the memory back without waiting for the errand.
type loan struct {
	errand *errand
	data   []byte
}

func (l *loan) Read(into []byte) (int, error)  { return l.move(into, l.data) }
func (l *loan) Write(from []byte) (int, error) { return l.move(l.data, from) }

func (l *loan) move(into, from []byte) (count int, err error) {
	err = l.errand.do(func() (*core.Request, error) {
		count = copy(into, from)
		return nil, nil
	})
	l.data = l.data[count:]
	return count, err
}

// visit is an errand on one key that needs no other member. It runs after this worker's earlier requests.
func (s *Store) visit(verb string, key Key, work func(*errand, *entry) error) (*core.Task, error) {
	var known *entry
	if err := s.locked(func() (err error) { known, err = s.entry(key); return err }); err != nil {
		return nil, err
	}
	return s.runErrand(verb, func(e *errand) error {
		err := e.do(func() (*core.Request, error) {
			earlier := &milestone{name: verb}
			s.Begin(&earlier.Request, earlier)
			earlier.AfterEarlier(func() { earlier.Complete(nil) })
			return &earlier.Request, nil
		})
		if err != nil {
			return err
		}
		return work(e, known)
	})
}

// visitPlanes is visit for a key that must be dense.
func (s *Store) visitPlanes(verb string, key Key, work func(*errand, *entry) error) (*core.Task, error) {
	return s.visit(verb, key, func(e *errand, known *entry) error {
		if known.table != nil {
			return status.Errorf(status.Argument, "key %s is a table, which has no planes to read or write; "+
				"use row_sparse_pull for its rows, table_info for its size, or save and load for its state", known.name)
		}
		return work(e, known)
	})
}

// TableInfo fills in info by the time that the task completes.
func (s *Store) TableInfo(key Key, info *TableInfo) (*core.Task, error) {
	return s.visit(verbTableInfo, key, func(e *errand, known *entry) error {
		if known.table == nil {
			return status.Errorf(status.Argument, "key %s is %v, not a table; table_info takes the keys of init_table", known.name, known.spec)
		}
		state, err := e.describeTable(known)
		*info = TableInfo{Options: *known.table, Stats: state.Stats}
		return err
	})
}

// StateInfo fills in info by the time that the task completes.
func (s *Store) StateInfo(key Key, info *StateInfo) (*core.Task, error) {
	return s.visitPlanes("read of state", key, func(e *errand, known *entry) error {
		state, err := e.describe(known)
		*info = StateInfo{Class: state.Class, Steps: state.Steps, Planes: planeNames(state)}
		return err
	})
}

// resolve holds planes against a key, and the class that names its slots.
func (p Planes) resolve(key *entry, class string) (resolved []protocol.Plane, err error) {
	if err := checkStateFits(key.name, key.spec, class); err != nil {
		return nil, err
	}
	for i, name := range p.Names {
		plane := planeNamed(name, class)
		if name == "" || !plane.Valid(key.spec.DType) || slices.Contains(resolved, plane) {
			return nil, status.Errorf(status.Argument, "key %s with optimizer %q has no plane %q, or that is listed twice", key.name, class, name)
		}
		wanted := tensor.Spec{DType: plane.DType(key.spec.DType), Shape: key.spec.Shape}
		if plane >= protocol.FirstSlotPlane {
			wanted.Shape = checkpoint.SlotShape(class, wanted.Shape)
		}
		if !p.Tensors[i].Equal(wanted) {
			return nil, status.Errorf(status.Argument, "plane %q of key %s is %v, not %v", name, key.name, wanted, p.Tensors[i].Spec)
		}
		resolved = append(resolved, plane)
	}
	return resolved, nil
}

// ReadState copies planes from the servers.
func (s *Store) ReadState(key Key, into Planes) (*core.Task, error) {
	return s.visitPlanes("read of state", key, func(e *errand, known *entry) error {
		state, err := e.describe(known)
		if err != nil {
			return err
		}
		planes, err := into.resolve(known, state.Class)
		for i := 0; err == nil && i < len(planes); i++ {
			err = e.readPlane(known, planes[i], state.Class, &loan{e, into.Tensors[i].Data})
		}
		return err
	})
}

// WriteState replaces a key's optimizer state and master weights, and its value if that is among the planes.
func (s *Store) WriteState(key Key, class string, steps uint64, from Planes) (*core.Task, error) {
	if class != "" && optim.SlotNames(class) == nil {
		return nil, status.Errorf(status.Argument, "there is no optimizer %q", class)
	}
	return s.visitPlanes("write of state", key, func(e *errand, known *entry) error {
		planes, err := from.resolve(known, class)
		if err == nil {
			err = e.do(func() (*core.Request, error) {
				e.resetState(known, class, steps)
				reset := &milestone{name: e.verb, servers: s.Servers}
				s.Begin(&reset.Request, reset)
				s.FenceServers(func() { reset.Complete(nil) })
				return &reset.Request, nil
			})
		}
		for i := 0; err == nil && i < len(planes); i++ {
			err = e.writePlane(known, planes[i], class, &loan{e, from.Tensors[i].Data})
		}
		return err
	})
}
