package worker

import (
	"bytes"
	"cmp"
	"encoding/gob"
	"maps"
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/compress/feedback"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/snapshot"
)

// This file lets one worker read and restore the residuals of one key, with no help from the others.
// A string key also stands for the all-reduces of that name, of which there is one for each spec.

// residualSnapshot is stored by users, in gob's format, so its fields must keep their names and meanings.
// It does not name the key, and may be restored to another.
type residualSnapshot struct {
	Rank int
	Keys []keySnapshot
}

type keySnapshot struct {
	AllReduce bool
	Spec      tensor.Spec
	Pushes    uint64
	// Each has an element for every chunk, or none.
	Worker, Servers []chunkSnapshot
}

// chunkSnapshot is a feedback.State. An empty plane stands for zeros.
type chunkSnapshot struct {
	Codec              string
	Rate               float64
	Residual, Momentum []byte
}

// ResidualKey is a key or a named all-reduce that has been compressed.
type ResidualKey struct {
	Key   any     `json:"key"`
	Shape []int64 `json:"shape"`
}

// ResidualKeys lists those that a push or a load has left with a codec's state. A load leaves every member the same list.
func (s *Store) ResidualKeys() (all []ResidualKey, err error) {
	all = []ResidualKey{}
	err = s.locked(func() error {
		for key, known := range s.keys {
			if !slices.ContainsFunc(known.carried.chunks, func(state feedback.State) bool { return state.Codec != "" }) {
				continue
			}
			listed := ResidualKey{Key: key.Number, Shape: append([]int64{}, known.Spec.Shape...)}
			if key.Named {
				listed.Key = key.Name
			}
			all = append(all, listed)
		}
		return nil
	})
	return all, err
}

// keysFor returns the keys that a user's key stands for, including those that only wait to be restored.
func (s *Store) keysFor(key Key) (all []Key, err error) {
	if !key.Named {
		if _, err = s.entry(key); err != nil {
			return nil, err
		}
	}
	matches := func(other Key) bool {
		other.Reduced = ""
		return other == key
	}
	for other, known := range s.keys {
		if !matches(other) || known.Table != nil {
			continue
		}
		if !known.idle() {
			return nil, status.Errorf(status.Argument, "key %s has a call pending, which will change its residuals; wait for that first", known.name)
		}
		all = append(all, other)
	}
	for other := range s.restoring {
		if matches(other) && s.keys[other] == nil {
			all = append(all, other)
		}
	}
	slices.SortFunc(all, func(a, b Key) int { return cmp.Compare(a.Reduced, b.Reduced) })
	return all, cmp.Or(s.checkKeyed(), key.Check())
}

// ResidualsBound is no less than the length of ReadResiduals' result.
func (s *Store) ResidualsBound(key Key) (bound int, err error) {
	const headerBytes, chunkBytes, planes = 1024, 128, 3
	err = s.locked(func() error {
		keys, err := s.keysFor(key)
		for _, each := range keys {
			var spec tensor.Spec
			if waiting := s.restoring[each]; waiting != nil {
				spec = waiting.Spec
			} else if known := s.keys[each]; known.carried.chunks != nil {
				spec = known.Spec
			} else {
				continue
			}
			bound += headerBytes + chunkBytes*s.gridOf(spec, each.Reduced != "").Chunks + planes*4*spec.Elements()
		}
		return err
	})
	return bound, err
}

// ReadResiduals sets data to this worker's and the servers' state for a key, or to nil if there is none.
func (s *Store) ReadResiduals(key Key, data *[]byte) (*node.Task, error) {
	return s.runExclusive("read of residuals", func(p *procedure) error {
		read := residualSnapshot{Rank: s.Rank}
		live := map[int]*entry{}
		err := p.locked(func() error {
			keys, err := s.keysFor(key)
			for _, each := range keys {
				if waiting := s.restoring[each]; waiting != nil {
					read.Keys = append(read.Keys, *waiting)
				} else if known := s.keys[each]; known.carried.chunks != nil {
					live[len(read.Keys)] = known
					read.Keys = append(read.Keys, known.snapshot())
				}
			}
			return err
		})
		for index, known := range live {
			if err == nil {
				read.Keys[index].Servers, err = snapshotServers(&p.stream, known)
			}
		}
		if err != nil || len(read.Keys) == 0 {
			return err
		}
		var encoded bytes.Buffer
		err = gob.NewEncoder(&encoded).Encode(read)
		*data = encoded.Bytes()
		return err
	})
}

func clonePlane(plane *buffer.Buffer) []byte {
	if plane == nil {
		return nil
	}
	return bytes.Clone(plane.Data)
}

// snapshot leaves out the servers' part.
func (e *entry) snapshot() keySnapshot {
	saved := keySnapshot{AllReduce: e.reduction, Spec: e.Spec, Pushes: e.carried.pushes}
	for _, state := range e.carried.chunks {
		saved.Worker = append(saved.Worker, chunkSnapshot{state.Codec, state.Rate, clonePlane(state.Residual), clonePlane(state.Momentum)})
	}
	return saved
}

func snapshotServers(stream *snapshot.Stream, key *entry) (chunks []chunkSnapshot, err error) {
	states, hasResidual, err := stream.DescribeResiduals(key.layout)
	if err != nil || !hasResidual {
		return nil, err
	}
	var plane bytes.Buffer
	plane.Grow(4 * key.grid.Elements)
	err = stream.ReadPlane(key.layout, protocol.ResidualPlane, "", &plane)
	for index, state := range states {
		chunks = append(chunks, chunkSnapshot{Codec: state.Codec, Rate: state.Rate, Residual: plane.Next(4 * key.grid.Length(index))})
	}
	return chunks, err
}

func (s *Store) canRestore(k *keySnapshot) bool {
	if k.Spec.Check() != nil || !compressible(k.Spec.DType) {
		return false
	}
	grid := s.gridOf(k.Spec, k.AllReduce)
	for _, chunks := range [][]chunkSnapshot{k.Worker, k.Servers} {
		if len(chunks) != 0 && len(chunks) != grid.Chunks {
			return false
		}
		for index, chunk := range chunks {
			fits := func(plane []byte) bool { return len(plane) == 0 || len(plane) == 4*grid.Length(index) }
			if !fits(chunk.Residual) || !fits(chunk.Momentum) || !(chunk.Rate >= 0) {
				return false
			}
		}
	}
	return true
}

func (s *Store) decodeResiduals(key Key, data []byte) (given residualSnapshot, err error) {
	if len(data) > 0 {
		err = gob.NewDecoder(bytes.NewReader(data)).Decode(&given)
	}
	if err != nil || slices.ContainsFunc(given.Keys, func(saved keySnapshot) bool { return !s.canRestore(&saved) }) {
		return given, status.Errorf(status.Argument, "the residuals given for key %v are damaged, or did not come from a read of residuals in this type of store", key)
	}
	return given, nil
}

// WriteResiduals replaces a key's residuals as of its next push, since an all-reduce has no key before that.
//
// What a worker holds back must be delivered once, so only the rank that read the data takes the worker's part.
// Another rank keeps its own if that is from the same push, as after a load of the same step, and else drops it.
func (s *Store) WriteResiduals(key Key, data []byte) error {
	given, err := s.decodeResiduals(key, data)
	if err != nil {
		return err
	}
	key.Name = strings.Clone(key.Name) // It may be the caller's memory.
	return s.locked(func() error {
		present, err := s.keysFor(key)
		if err != nil {
			return err
		}
		next := map[Key]*keySnapshot{}
		for _, saved := range given.Keys {
			target, err := s.targetOf(key, &saved)
			if err != nil {
				return err
			}
			if given.Rank != s.Rank {
				saved.Worker = s.ownChunksAt(target, saved.Pushes)
			}
			next[target] = &saved
		}
		if s.restoring == nil {
			s.restoring = map[Key]*keySnapshot{}
		}
		for _, each := range present {
			delete(s.restoring, each)
			if known := s.keys[each]; known != nil && known.carried.chunks != nil {
				s.restoring[each] = &keySnapshot{AllReduce: known.reduction, Spec: known.Spec}
			}
		}
		maps.Copy(s.restoring, next)
		return nil
	})
}

func (s *Store) targetOf(key Key, saved *keySnapshot) (Key, error) {
	if saved.AllReduce && key.Named {
		key.Reduced = saved.Spec.String()
		return key, nil
	}
	known, err := s.entry(key)
	if err == nil && (saved.AllReduce || known.Table != nil || !slices.Equal(known.Spec.Shape, saved.Spec.Shape) || !compressible(known.Spec.DType)) {
		err = status.Errorf(status.Mismatch, "key %s holds %s, but the residuals are for another, of %v; nothing was changed",
			known.name, known.Form, saved.Spec)
	}
	return key, err
}

// ownChunksAt is nil unless this worker's state for the key is from after so many pushes.
func (s *Store) ownChunksAt(key Key, pushes uint64) []chunkSnapshot {
	own := s.restoring[key]
	if known := s.keys[key]; own == nil && known != nil {
		live := known.snapshot()
		own = &live
	}
	if own == nil || own.Pushes != pushes {
		return nil
	}
	return own.Worker
}

// restoreResiduals comes just before a push. The round cannot close without that push, so the servers have their
// residuals by then, however many workers send them.
func (e *entry) restoreResiduals() {
	s := e.store
	if len(s.restoring) == 0 {
		return
	}
	key, _ := ParseKey(e.name)
	saved := s.restoring[key]
	if saved == nil {
		return
	}
	delete(s.restoring, key)
	e.carried.drop()
	e.carried = carried{pushes: saved.Pushes, chunks: make([]feedback.State, e.grid.Chunks)}
	for index, chunk := range saved.Worker {
		if err := e.carried.chunks[index].Restore(&s.Node.Loop.Pool, chunk.Codec, chunk.Rate, chunk.Residual, chunk.Momentum); err != nil {
			s.Fail(err)
			return
		}
	}
	servers := saved.Servers
	if servers == nil {
		servers = make([]chunkSnapshot, e.grid.Chunks)
	}
	for i := range e.channels {
		c := &e.channels[i]
		c.unrestored = servers[c.part.First:][:c.part.Chunks]
		// Posted frames overtake queued ones, and the one that creates the key may still be queued.
		if c.sends.Len() == 0 {
			c.restoreServer()
		}
	}
}

func (c *channel) restoreServer() {
	for i, chunk := range c.unrestored {
		c.post(&protocol.SetResidual{Chunk: c.part.First + i, Residual: protocol.Residual{Codec: chunk.Codec, Rate: chunk.Rate}, Data: chunk.Residual})
	}
	c.unrestored = nil
}

// UndoPush takes each key's last push out of its residuals and momentum, here and on the servers.
// If that push lacked the parameter "undo", it drops them.
func (s *Store) UndoPush(keys []Key) error {
	return s.locked(func() error {
		var all []Key
		for _, key := range keys {
			found, err := s.keysFor(key)
			if err != nil {
				return err
			}
			all = append(all, found...)
		}
		for _, key := range all {
			if known := s.keys[key]; known != nil && known.carried.chunks != nil {
				known.undoPush()
			}
		}
		return nil
	})
}

func (e *entry) undoPush() {
	for i := range e.carried.chunks {
		e.carried.chunks[i].Undo()
	}
	e.postToEveryPart(new(protocol.UndoResiduals))
}
