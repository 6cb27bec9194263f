package scratch

import (
	"sync"

	bolt "go.etcd.io/bbolt"
	"golang.org/x/sys/unix"
)

// bbolt reads through a mapping, whose pages count as the process's memory once they have been touched. So all of them
// are unmapped whenever the process's indexes may have touched maxResidentBytes. They stay in the kernel's page cache.
const (
	maxResidentBytes = 96 << 20
	// Finding a run faults in a leaf and perhaps a branch, and the kernel maps 64 KiB around each.
	residentBytesPerRun = 128 << 10
)

var resident = residency{most: maxResidentBytes, bytes: map[*bolt.DB]int64{}}

// residency has an upper bound on the mapped bytes of each database.
type residency struct {
	mutex       sync.Mutex
	bytes       map[*bolt.DB]int64
	total, most int64
}

// count follows a transaction that touched so many runs of a database of the given size. No transaction may be open on this thread.
func (r *residency) count(db *bolt.DB, runs int, size int64) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	added := max(0, min(int64(runs)*residentBytesPerRun, size-r.bytes[db]))
	r.bytes[db] += added
	r.total += added
	if r.total <= r.most {
		return
	}
	for each := range r.bytes {
		unmapPages(each)
	}
	clear(r.bytes)
	r.total = 0
}

func (r *residency) forget(db *bolt.DB) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.total -= r.bytes[db]
	delete(r.bytes, db)
}

// unmapPages holds a transaction, during which the mapping cannot move.
func unmapPages(db *bolt.DB) {
	_ = db.View(func(tx *bolt.Tx) error {
		_, _, _ = unix.Syscall(unix.SYS_MADVISE, db.Info().Data, uintptr(tx.Size()), unix.MADV_DONTNEED)
		return nil
	})
}
