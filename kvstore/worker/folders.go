package worker

import (
	"maps"
	"path/filepath"
	"slices"
	"sync"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/node"
)

// savers keeps two open stores of one process from replacing each other's checkpoint, since a folder holds only one.
// A store with the same keys is taken for a new run of the same model, and may.
var savers = folderClaims{byFolder: map[folder]*claim{}}

type folderClaims struct {
	mutex    sync.Mutex
	byFolder map[folder]*claim
}

// folder has an empty path if it does not exist.
type folder struct {
	process *node.Process
	path    string
}

type claim struct {
	// stores has the open store that last saved to the folder, and then those that have loaded it since.
	stores []*Store
	keys   uint64 // a hash of what was saved
}

func (s *Store) folder(directory string) folder {
	absolute, _ := filepath.Abs(directory)
	resolved, _ := filepath.EvalSymlinks(absolute)
	return folder{s.process, resolved}
}

// hashKeys is for a save, during which no key is added.
func (s *Store) hashKeys() (sum uint64) {
	for _, key := range s.keys {
		sum += key.nameHash() * uint64(2*key.Spec.Bytes()+1)
	}
	return sum
}

func (f *folderClaims) check(s *Store, directory string) error {
	at := s.folder(directory)
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if held := f.byFolder[at]; at.path != "" && held != nil && !slices.Contains(held.stores, s) && held.keys != s.hashKeys() {
		return status.Errorf(status.Argument, "%q holds other keys, from %s of this process, and a save would replace them; "+
			"give each store a folder of its own, or first close that store or load the folder", directory, held.stores[0].Label)
	}
	return nil
}

func (f *folderClaims) saved(s *Store, directory string) {
	at := s.folder(directory)
	f.mutex.Lock()
	defer f.mutex.Unlock()
	f.byFolder[at] = &claim{[]*Store{s}, s.hashKeys()}
}

func (f *folderClaims) loaded(s *Store, directory string) {
	at := s.folder(directory)
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if held := f.byFolder[at]; held != nil && !slices.Contains(held.stores, s) {
		held.stores = append(held.stores, s)
	}
}

func (f *folderClaims) forget(closed *Store) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	maps.DeleteFunc(f.byFolder, func(_ folder, held *claim) bool { return held.stores[0] == closed })
}
