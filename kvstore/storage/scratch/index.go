package scratch

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"os"
	"runtime/debug"
	"slices"
	"sort"
	"sync/atomic"

	bolt "go.etcd.io/bbolt"

	"github.com/gradwire/gradwire/core/base/forkguard"
)

// Absent is the slot of an id that an Index lacks.
const Absent int32 = -1

const (
	// A value in the database is a run of up to runPairs ids with their slots, in order. That takes a third of the
	// space of a key for each id, so a batch of changes rewrites a third of the pages.
	runPairs  = 64
	pairBytes = 12
	// runsPerTransaction bounds the pages that a transaction holds, and those that it maps.
	runsPerTransaction = 128
)

var bucketName = []byte("slots")

// Index maps ids to slots, in a bbolt database. Lookups may run beside each other, and beside one Update.
//
// A run's key is the greatest id that it may hold, so the last run has math.MaxInt64.
type Index struct {
	folder string
	// db is nil until the first Update, so that a small table never pays for it.
	db        atomic.Pointer[bolt.DB]
	closeFile func()
}

// newFile returns a file for bbolt. It is emptied as it is closed, since a forked child inherits the mapping, and with that the space.
func newFile(folder string) (file *os.File, closeFile func(), err error) {
	descriptor, err := open(folder)
	if err != nil {
		return nil, nil, err
	}
	file = os.NewFile(uintptr(descriptor), "the index")
	untrack := forkguard.Track(file)
	return file, func() {
		_ = file.Truncate(0)
		untrack()
	}, nil
}

// NewIndex makes an empty index. Its folder has passed Create.
func NewIndex(folder string) *Index { return &Index{folder: folder} }

func (x *Index) open() (*bolt.DB, error) {
	if db := x.db.Load(); db != nil {
		return db, nil
	}
	file, closeFile, err := newFile(x.folder)
	if err != nil {
		return nil, err
	}
	db, err := bolt.Open(file.Name(), 0o600, &bolt.Options{
		OpenFile: func(string, int, os.FileMode) (*os.File, error) { return file, nil },
		NoSync:   true, NoGrowSync: true, NoStatistics: true, PageSize: 4096, FreelistType: bolt.FreelistMapType,
	})
	if err != nil {
		closeFile()
		return nil, err
	}
	x.closeFile = closeFile
	x.db.Store(db)
	return db, nil
}

// Close frees the index's space. Nothing else may be running.
func (x *Index) Close() {
	if db := x.db.Swap(nil); db != nil {
		resident.forget(db)
		x.closeFile()
		_ = db.Close()
	}
}

// transact runs db.View or db.Update. A page that the disk cannot give is a fault in the mapping, which becomes an error.
func transact(db *bolt.DB, run func(func(*bolt.Tx) error) error, work func(*bolt.Tx) (runs int, err error)) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the index is damaged: %v", cause)
		}
	}()
	var touched int
	var size int64
	err = run(func(tx *bolt.Tx) (err error) {
		size = tx.Size()
		touched, err = work(tx)
		return err
	})
	resident.count(db, touched, size)
	return err
}

func keyOf(id int64) []byte {
	return binary.BigEndian.AppendUint64(make([]byte, 0, 8), uint64(id)^1<<63)
}

func boundOf(key []byte) int64 { return int64(binary.BigEndian.Uint64(key) ^ 1<<63) }

// run is encoded pairs.
type run []byte

func (r run) pairs() int       { return len(r) / pairBytes }
func (r run) id(i int) int64   { return int64(binary.LittleEndian.Uint64(r[i*pairBytes:])) }
func (r run) slot(i int) int32 { return int32(binary.LittleEndian.Uint32(r[i*pairBytes+8:])) }

// search returns the position of the first pair whose id is not less than the given one, and whether it is that id.
func (r run) search(id int64) (int, bool) {
	i := sort.Search(r.pairs(), func(i int) bool { return r.id(i) >= id })
	return i, i < r.pairs() && r.id(i) == id
}

// merge returns a new run, with changes that are in order and distinct.
func (r run) merge(changes []change) run {
	merged := make(run, 0, len(r)+len(changes)*pairBytes)
	for _, next := range changes {
		i, found := r.search(next.id)
		merged = append(merged, r[:i*pairBytes]...)
		if found {
			i++
		}
		r = r[i*pairBytes:]
		if next.slot != Absent {
			merged = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64(merged, uint64(next.id)), uint32(next.slot))
		}
	}
	return append(merged, r...)
}

// Lookup sets slots[i] to the slot of ids[i], or to Absent. It is quickest for ids in order.
func (x *Index) Lookup(ids []int64, slots []int32) error {
	for i := range slots {
		slots[i] = Absent
	}
	db := x.db.Load()
	if db == nil {
		return nil
	}
	return inShares(len(ids), func(next, end int) error {
		for next < end {
			if err := transact(db, db.View, func(tx *bolt.Tx) (int, error) {
				done, runs := lookUpSome(tx.Bucket(bucketName), ids[next:end], slots[next:end])
				next += done
				return runs, nil
			}); err != nil {
				return unreadable(x.folder, err)
			}
		}
		return nil
	})
}

func lookUpSome(bucket *bolt.Bucket, ids []int64, slots []int32) (done, runs int) {
	if bucket == nil {
		return len(ids), 0
	}
	for cursor := bucket.Cursor(); done < len(ids) && runs < runsPerTransaction; runs++ {
		least := ids[done]
		key, value := cursor.Seek(keyOf(least))
		for bound := boundOf(key); done < len(ids) && least <= ids[done] && ids[done] <= bound; done++ {
			if i, found := run(value).search(ids[done]); found {
				slots[done] = run(value).slot(i)
			}
		}
	}
	return done, runs
}

type change struct {
	id          int64
	slot, order int32
}

// Update gives each id its slot, or removes it if that is Absent. Of an id's changes, the last counts.
// If it fails, some have been made, the other ids are as they were, and it can be repeated.
func (x *Index) Update(ids []int64, slots []int32) error {
	changes := make([]change, len(ids))
	for i, id := range ids {
		changes[i] = change{id, slots[i], int32(i)}
	}
	slices.SortFunc(changes, func(a, b change) int {
		if a.id != b.id {
			return cmp.Compare(a.id, b.id)
		}
		return int(b.order - a.order)
	})
	changes = slices.CompactFunc(changes, func(a, b change) bool { return a.id == b.id })
	db, err := x.open()
	for err == nil && len(changes) > 0 {
		err = transact(db, db.Update, func(tx *bolt.Tx) (runs int, err error) {
			changes, runs, err = updateSome(tx, changes)
			return runs, err
		})
	}
	if err != nil {
		return unwritable(x.folder, err)
	}
	return nil
}

func updateSome(tx *bolt.Tx, changes []change) (rest []change, runs int, err error) {
	bucket, err := tx.CreateBucketIfNotExists(bucketName)
	if err != nil {
		return changes, 0, err
	}
	bucket.FillPercent = 0.9
	for cursor := bucket.Cursor(); err == nil && len(changes) > 0 && runs < runsPerTransaction; {
		bound := int64(math.MaxInt64)
		key, value := cursor.Seek(keyOf(changes[0].id))
		if key != nil {
			bound = boundOf(key)
		}
		taken := 1
		for taken < min(len(changes), runPairs*runsPerTransaction) && changes[taken].id <= bound {
			taken++
		}
		merged := run(value).merge(changes[:taken])
		err = replaceRun(bucket, bound, merged)
		changes = changes[taken:]
		runs += 1 + merged.pairs()/runPairs
	}
	return changes, runs, err
}

// replaceRun cuts a run that is too long into equal parts, and drops one that is empty, unless it is the last.
func replaceRun(bucket *bolt.Bucket, bound int64, merged run) error {
	if len(merged) == 0 && bound != math.MaxInt64 {
		return bucket.Delete(keyOf(bound))
	}
	for parts := (merged.pairs() + runPairs - 1) / runPairs; parts > 1; parts-- {
		pairs := merged.pairs() / parts
		if err := bucket.Put(keyOf(merged.id(pairs-1)), merged[:pairs*pairBytes]); err != nil {
			return err
		}
		merged = merged[pairs*pairBytes:]
	}
	return bucket.Put(keyOf(bound), merged)
}
