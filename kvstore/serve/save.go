package serve

import (
	"context"
	"sync/atomic"

	"github.com/gradwire/gradwire/kvstore/checkpoint"
)

// heapIndexBytes is how much of a save's indexes may be in the heap. The rest go in files.
const heapIndexBytes = 64 << 20

// save is the checkpoint as one manifest describes it. It does not change, and lasts until its last holder releases it.
type save struct {
	// number counts the saves that this process has served, from 1. It is their version and their epoch.
	number  int64
	files   *checkpoint.Reader
	keys    []key
	byName  map[string]int
	indexes map[idLists]*index
	// version is nil until a reader first wants one.
	version atomic.Pointer[version]
	holders atomic.Int32
}

// openSave verifies and indexes what previous lacks, which may be nil. The caller holds the result.
func openSave(ctx context.Context, directory, storage string, previous *save) (_ *save, err error) {
	s := &save{number: 1, byName: map[string]int{}, indexes: map[idLists]*index{}}
	if previous == nil {
		previous = new(save)
	}
	if s.files, err = checkpoint.OpenAfter(ctx, directory, previous.files); err != nil {
		return nil, err
	}
	s.number += previous.number
	s.hold()
	inHeap := 0
	for i := range s.files.Contents.Keys {
		next := key{Key: &s.files.Contents.Keys[i]}
		for _, written := range s.files.History(i) {
			held := layer{values: written.Region(checkpoint.Value)}
			ids := idLists{written.Region(checkpoint.IDs), written.Region(checkpoint.RemovedIDs)}
			if written.Delta != nil && ids.count() == 0 {
				continue
			}
			if written.Delta != nil || written.Table != nil {
				if held.ids, err = s.index(ctx, ids, previous, storage, &inHeap); err != nil {
					s.release()
					return nil, err
				}
			}
			next.layers = append(next.layers, held)
		}
		s.keys = append(s.keys, next)
		s.byName[next.Label()] = i
	}
	return s, nil
}

func (s *save) index(ctx context.Context, ids idLists, previous *save, storage string, inHeap *int) (made *index, err error) {
	if made = s.indexes[ids]; made != nil { // Empty tables have the same.
		return made, nil
	}
	bytes := 8 * ids.indexWords()
	switch made = previous.indexes[ids]; {
	case made != nil:
		made.sharers.Add(1)
	case *inHeap+bytes <= heapIndexBytes || ids.count() < bucketIDs:
		made, err = newIndex(ctx, ids, "")
	default:
		made, err = newIndex(ctx, ids, storage)
	}
	if err != nil {
		return nil, err
	}
	if made.mapped == nil {
		*inHeap += bytes
	}
	s.indexes[ids] = made
	return made, nil
}

func (s *save) hold() *save {
	s.holders.Add(1)
	return s
}

// release may be called on nil.
func (s *save) release() {
	if s == nil || s.holders.Add(-1) > 0 {
		return
	}
	for _, each := range s.indexes {
		each.release()
	}
	s.files.Close()
}
