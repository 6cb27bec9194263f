package table

// Disk is how a table with MaxMemory reaches its files. The shell provides it.
type Disk interface {
	Create() (File, error)
	NewIndex() Index
	// Start has run called on another thread. It then calls finish as the table's owner, and retries whatever waits for a Fetch.
	Start(run, finish func())
}

// File is scratch space. Read and Write give an equal part of their bytes to each offset. They may run at the same
// time, on different bytes.
type File interface {
	// Grow reserves space up to a size. A write past that finds its own, or fails.
	Grow(bytes int64) error
	Read(offsets []int64, into []byte) error
	Write(offsets []int64, data []byte) error
	Close()
}

// Index is a scratch map from ids to slots, in which -1 means absent. Lookups may run beside an Update of other ids.
type Index interface {
	Lookup(ids []int64, slots []int32) error
	// Update makes changes in order. One that fails can be repeated.
	Update(ids []int64, slots []int32) error
	Close()
}

// tally counts what has been asked of the disk, and how much of that is done. stalls counts what was read on the spot.
type tally struct{ asked, done, fetched, stalls uint64 }
