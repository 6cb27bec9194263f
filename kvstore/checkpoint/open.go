package checkpoint

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gradwire/gradwire/core/base/status"
)

// Reader is a verified checkpoint. It holds its files open, so a later save does not disturb it.
type Reader struct {
	// Contents are the latest save's.
	Contents Contents
	source   folder
	text     []byte // of the manifest
	manifest *manifest
	layers   []*layer // the base, and then each delta
	closing  sync.Once
}

// layer is what one save wrote.
type layer struct {
	keys    []Key
	entries entryList
	files   map[string]*dataFile // by role
	// earlier has the index in the layer before of each key that is a delta.
	earlier map[int]int
	// sharers counts the readers that have it, less one.
	sharers atomic.Int32
}

// Open reads and verifies every byte of the checkpoint in directory, in memory that grows only with the number of keys.
func Open(ctx context.Context, directory string) (*Reader, error) {
	return OpenAfter(ctx, directory, nil)
}

// OpenAfter is Open, but does not read again the saves that an open reader has verified.
func OpenAfter(ctx context.Context, directory string, previous *Reader) (*Reader, error) {
	if directory == "" {
		return nil, status.Errorf(status.Argument, "cannot load the checkpoint: the folder's name is empty")
	}
	source := folder(directory)
	text, err := source.readManifest()
	if errors.Is(err, fs.ErrNotExist) {
		return nil, status.Errorf(status.Argument, "there is no checkpoint in %q: %s is missing", directory, manifestName)
	}
	if err != nil {
		return nil, unusable(source.path(manifestName), err)
	}
	for {
		reader := &Reader{source: source, text: text}
		failure := reader.open(ctx, source, text, previous)
		if failure == nil {
			return reader, nil
		}
		reader.Close()
		// Readers take no lock, so a save may have just replaced the manifest and removed its files.
		newer, err := source.readManifest()
		if err != nil || bytes.Equal(newer, text) || ctx.Err() != nil {
			return nil, failure
		}
		text = newer
	}
}

func (r *Reader) open(ctx context.Context, source folder, text []byte, previous *Reader) (err error) {
	if r.manifest, err = decodeManifest(text); err != nil {
		return unusable(source.path(manifestName), err)
	}
	var earlier []Key
	verified := 0
	for i, files := range r.manifest.layers() {
		if i == verified {
			if kept := previous.shared(i, r.manifest); kept != nil {
				r.layers = append(r.layers, kept)
				earlier = kept.keys
				verified++
				continue
			}
		}
		opened := &layer{files: map[string]*dataFile{}}
		r.layers = append(r.layers, opened)
		for _, role := range slices.Sorted(maps.Keys(files)) {
			data, err := source.openData(files[role])
			if err != nil {
				return err
			}
			opened.files[role] = data
		}
	}
	for i := verified; i < len(r.layers); i++ {
		next := r.layers[i]
		listed, listing, err := r.readCatalog(ctx, next, source.path(manifestName))
		if err != nil {
			return err
		}
		if i < len(r.layers)-1 {
			listed.Compression = nil
		}
		r.Contents, next.keys, next.entries = listed.Contents, listed.Keys, listed.entries()
		if r.manifest.Version == 1 {
			next.entries.moveFeedback(stateRole)
		}
		if next.earlier, err = follow(earlier, next.keys); err != nil {
			return unusable(listing, err)
		}
		if err := next.verify(ctx, listing); err != nil {
			return err
		}
		earlier = next.keys
	}
	return nil
}

// readCatalog also returns the path of the file that lists the keys.
func (r *Reader) readCatalog(ctx context.Context, of *layer, manifestPath string) (*catalog, string, error) {
	listed, path := new(catalog), manifestPath
	sections := func(take func(json.RawMessage) error) (err error) {
		for i := 0; err == nil && i < len(r.manifest.Sections); i++ {
			err = take(r.manifest.Sections[i])
		}
		return err
	}
	if keys := of.files[keysRole]; keys != nil {
		if err := keys.verifyWhole(ctx); err != nil {
			return nil, "", err
		}
		path = keys.file.Name()
		sections = func(take func(json.RawMessage) error) error { return keys.eachLine(ctx, take) }
	}
	err := sections(listed.decodeSection)
	if err == nil {
		err = listed.checkAll()
	}
	if stopped := interrupted(ctx); stopped != nil {
		return nil, "", stopped
	}
	if err != nil {
		return nil, "", unusable(path, err)
	}
	return listed, path, nil
}

// follow finds what each delta builds on.
func follow(earlier, keys []Key) (map[int]int, error) {
	byLabel, found := make(map[string]int, len(earlier)), map[int]int{}
	for i := range earlier {
		byLabel[earlier[i].Label()] = i
	}
	for i := range keys {
		if key := &keys[i]; key.Delta != nil {
			before, known := byLabel[key.Label()]
			if !known || !key.follows(&earlier[before]) {
				return nil, fmt.Errorf("its delta of key %s does not follow from the save before", key.Label())
			}
			found[i] = before
		}
	}
	return found, nil
}

// verify finds each entry in one file of its kind.
func (l *layer) verify(ctx context.Context, listing string) error {
	for _, kind := range []string{weightsRole, stateRole, feedbackRole} {
		wanted := map[string]*entry{}
		for _, next := range l.entries.inFileOrder(kind) {
			wanted[next.name] = next
		}
		blamed := listing
		for _, role := range slices.Sorted(maps.Keys(l.files)) {
			if kindOf(role) != kind {
				continue
			}
			blamed = l.files[role].file.Name()
			if err := l.files[role].verifyTensors(ctx, wanted); err != nil {
				return err
			}
		}
		if len(wanted) > 0 {
			return unusable(blamed, fmt.Errorf("it lacks the tensor %q", slices.Min(slices.Collect(maps.Keys(wanted)))))
		}
	}
	return nil
}

// Close releases the files. It may be called more than once.
func (r *Reader) Close() { r.closing.Do(r.release) }

func (r *Reader) release() {
	for _, held := range r.layers {
		if held.sharers.Add(-1) >= 0 {
			continue
		}
		for _, data := range held.files {
			data.file.Close()
		}
	}
}
