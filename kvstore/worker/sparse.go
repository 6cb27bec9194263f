package worker

import (
	"fmt"
	"hash/crc64"
	"math/rand/v2"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/rows"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// InitTable is Init for a hash table.
func (s *Store) InitTable(key Key, spec table.Spec) (*node.Request, error) {
	return s.submit(func() (*node.Request, error) { return s.startTable(new(call), key, spec) })
}

func (s *Store) startTable(c *call, key Key, spec table.Spec) (*node.Request, error) {
	if err := spec.Check(); err != nil {
		return nil, err
	}
	if err := s.checkStorage(key, spec); err != nil {
		return nil, err
	}
	if spec.Seed == table.RandomSeed {
		spec.Seed = s.newSeed(key, spec)
	}
	c.verb, c.table = verbInit, &spec
	return s.start(c, []Key{key}, []tensor.Tensor{{Spec: protocol.TableForm(spec).Spec}}, nil)
}

// newSeed gives each table other first values. They differ between runs too, unless the store is deterministic.
func (s *Store) newSeed(key Key, spec table.Spec) uint64 {
	switch {
	case spec.Initializer == table.Zeros:
		return 0
	case s.options.Deterministic:
		return crc64.Checksum(fmt.Appendln(nil, s.ID, key), crc64.MakeTable(crc64.ECMA))
	}
	return rand.Uint64()
}

// PushRows contributes some rows to each key's next round.
func (s *Store) PushRows(keys []Key, ids, values []tensor.Tensor, priority int32) (*node.Request, error) {
	return s.begin(&call{verb: verbPushRows, priority: priority, ids: ids}, keys, values, nil)
}

// PullRows is Pull for some rows.
func (s *Store) PullRows(keys []Key, ids, outs []tensor.Tensor, priority int32) (*node.Request, error) {
	return s.begin(&call{verb: verbPullRows, priority: priority, ids: ids}, keys, nil, outs)
}

// includeRows is include for a call by rows. One of value and out is nil.
func (c *call) includeRows(key *entry, ids, value, out []tensor.Tensor) error {
	data := value
	if data == nil {
		data = out
	}
	if err := key.CheckRows(key.name, string(c.verb), ids[0].Spec, data[0].Spec); err != nil {
		return err
	}
	if a := key.gathering; a != nil {
		a.ids, a.values, a.outs = append(a.ids, ids...), append(a.values, value...), append(a.outs, out...)
		return nil
	}
	c.accesses = append(c.accesses, access{call: c, key: key, form: key.Form, ids: ids, values: value, outs: out, settings: key.settings})
	key.gathering = &c.accesses[len(c.accesses)-1]
	return nil
}

// selectRows copies the ids, so that what was checked is what is sent.
func (a *access) selectRows() error {
	count := 0
	for _, ids := range a.ids {
		count += ids.Elements()
	}
	if most := rows.MaxIDs / len(a.key.store.Members); count > most {
		return status.Errorf(status.Argument, "%s of key %s has %d ids; the limit is %d", a.call.verb, a.key.name, count, most)
	}
	a.rows = a.key.store.selections.Take()
	a.rows.Reset(count)
	for _, ids := range a.ids {
		a.rows.Append(tensor.View[int64](ids.Data))
	}
	return a.key.CheckIDs(a.key.name, a.rows.IDs)
}

// recycle keeps a finished call's memory for later ones.
func (s *Store) recycle(used *rows.Selection) {
	if used.Room() <= rows.LargestKept {
		s.selections.Give(used, mostSpares)
	}
}
