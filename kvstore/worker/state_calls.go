package worker

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/snapshot"
	"github.com/gradwire/gradwire/kvstore/storage/table"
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

// callerPlane reads or writes the rest of a caller's array, unless the call has been cancelled.
type callerPlane struct {
	procedure *keyProcedure
	data      []byte
}

func (c *callerPlane) Read(into []byte) (int, error)  { return c.move(into, c.data) }
func (c *callerPlane) Write(from []byte) (int, error) { return c.move(c.data, from) }

func (c *callerPlane) move(into, from []byte) (count int, err error) {
	err = c.procedure.borrow(func() { count = copy(into, from) })
	c.data = c.data[count:]
	return count, err
}

// runOnPlanes is runOnKey for a key that must be dense.
func (s *Store) runOnPlanes(verb string, kind intent, key Key, work func(*keyProcedure) error) (*node.Task, error) {
	return s.runOnKey(verb, kind, key, func(p *keyProcedure) error {
		if p.key.Table != nil {
			return status.Errorf(status.Argument, "key %s is a table, which has no planes to read or write; "+
				"use scan_rows and set_rows for its rows, table_info for its size, or save and load for its state", p.key.name)
		}
		if err := p.awaitRounds(); err != nil {
			return err
		}
		return work(p)
	})
}

// TableInfo fills in info by the time that the task completes.
func (s *Store) TableInfo(key Key, info *TableInfo) (*node.Task, error) {
	return s.runOnKey("table_info", watching, key, func(p *keyProcedure) error {
		if err := p.checkTable(); err != nil {
			return err
		}
		state, err := p.stream.Describe(p.key.layout)
		if err == nil {
			*info = TableInfo{Options: *state.Table, Stats: state.Stats}
		}
		return err
	})
}

// StateInfo fills in info by the time that the task completes.
func (s *Store) StateInfo(key Key, info *StateInfo) (*node.Task, error) {
	return s.runOnPlanes("read of state", reading, key, func(p *keyProcedure) error {
		state, err := p.stream.Describe(p.key.layout)
		*info = StateInfo{Class: state.Class, Steps: state.Steps, Planes: snapshot.PlaneNames(state)}
		return err
	})
}

// checkStateFits refuses row-wise state for a key whose chunks are not whole rows.
func checkStateFits(name string, spec tensor.Spec, class string) error {
	if optim.RowWise(class) && !(protocol.Form{Spec: spec}).HasRows() {
		return status.Errorf(status.Argument, "key %s holds %v, which has no rows for the state of %s", name, spec, class)
	}
	return nil
}

// resolve holds planes against a key, and the class that names its slots.
func (given Planes) resolve(key *entry, class string) (resolved []protocol.Plane, err error) {
	if err := checkStateFits(key.name, key.Spec, class); err != nil {
		return nil, err
	}
	for i, name := range given.Names {
		plane := snapshot.PlaneNamed(name, class)
		if name == "" || !plane.Valid(key.Spec.DType) || slices.Contains(resolved, plane) {
			return nil, status.Errorf(status.Argument, "key %s with optimizer %q has no plane %q, or that is listed twice", key.name, class, name)
		}
		wanted := tensor.Spec{DType: plane.DType(key.Spec.DType), Shape: key.Spec.Shape}
		if plane.IsSlot() {
			wanted.Shape = checkpoint.SlotShape(class, wanted.Shape)
		}
		if !given.Tensors[i].Equal(wanted) {
			return nil, status.Errorf(status.Argument, "plane %q of key %s is %v, not %v", name, key.name, wanted, given.Tensors[i].Spec)
		}
		resolved = append(resolved, plane)
	}
	return resolved, nil
}

// stepsPlane is the name under which ReadState gives the count of updates that goes with the planes.
const stepsPlane = "steps"

// ReadState copies planes from the servers.
func (s *Store) ReadState(key Key, into Planes) (*node.Task, error) {
	return s.runOnPlanes("read of state", reading, key, func(p *keyProcedure) error {
		known := p.key
		state, err := p.stream.Describe(known.layout)
		if err != nil {
			return err
		}
		if at := slices.Index(into.Names, stepsPlane); at >= 0 && into.Tensors[at].Equal(tensor.Spec{DType: tensor.Int64}) {
			if _, err := (&callerPlane{p, into.Tensors[at].Data}).Write(tensor.BytesOf([]uint64{state.Steps})); err != nil {
				return err
			}
			into = Planes{slices.Delete(into.Names, at, at+1), slices.Delete(into.Tensors, at, at+1)}
		}
		planes, err := into.resolve(known, state.Class)
		for i := 0; err == nil && i < len(planes); i++ {
			err = p.stream.ReadPlane(known.layout, planes[i], state.Class, &callerPlane{p, into.Tensors[i].Data})
		}
		return err
	})
}

// WriteState replaces a key's optimizer state and master weights, and its value if that is among the planes.
func (s *Store) WriteState(key Key, class string, steps uint64, from Planes) (*node.Task, error) {
	if class != "" && optim.SlotNames(class) == nil {
		return nil, status.Errorf(status.Argument, "there is no optimizer %q", class)
	}
	return s.runOnPlanes("write of state", writing, key, func(p *keyProcedure) error {
		known := p.key
		planes, err := from.resolve(known, class)
		if err == nil {
			err = p.Ask(known.layout, snapshot.ToEveryPart(known.layout, &protocol.Reset{State: protocol.State{Class: class, Steps: steps}}), nil)
		}
		for i := 0; err == nil && i < len(planes); i++ {
			err = p.stream.WritePlane(known.layout, planes[i], class, &callerPlane{p, from.Tensors[i].Data})
		}
		return err
	})
}
