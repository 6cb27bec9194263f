package checkpoint

import (
	"bufio"
	"context"
	"io"
	"maps"
	"os"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
)

// maxDeltas bounds a chain. So does the size of its base: see Accepts.
const maxDeltas = 16

// Draft is a save in progress, which holds its folder's lock. Its calls go in the order in which they are declared.
//
// Everything goes to new files, and one rename of the manifest commits them. So whenever a save fails or is killed,
// the folder holds the earlier checkpoint or the new one, whole.
type Draft struct {
	folder
	ctx       context.Context
	unlock    func()
	exclusive bool
	// earlier is nil if the folder has no checkpoint. With unknown, it has one that this release cannot read.
	earlier *manifest
	unknown bool

	stem     stem
	feedback layerFiles
	outputs  map[string]*output // by role
	entries  entryList
	extends  bool // the earlier checkpoint's chain
	kept     bool // a manifest may name the files
}

// Begin creates the directory if need be, and waits for other saves into it. The caller must Close the draft.
func Begin(ctx context.Context, directory string) (*Draft, error) {
	if directory == "" {
		return nil, status.Errorf(status.Argument, "cannot save the checkpoint: the folder's name is empty")
	}
	d := &Draft{folder: folder(directory), ctx: ctx, stem: newStem(), feedback: layerFiles{}, outputs: map[string]*output{}}
	if err := d.create(); err != nil {
		return nil, unwritable(directory, err)
	}
	// The program may change its working directory before the save ends.
	if !os.IsPathSeparator(directory[0]) {
		working, err := os.Getwd()
		if err != nil {
			return nil, unwritable(directory, err)
		}
		d.folder = folder(folder(working).path(directory))
	}
	var err error
	if d.unlock, d.exclusive, err = d.lock(ctx); err != nil {
		return nil, err
	}
	d.earlier, d.unknown = d.current()
	// A killed save may have left files that take the room this one needs. It may also have left
	// its rename unsynced, and until that is durable the files that it replaced are still needed.
	if leftovers := d.others(d.earlier.names()); d.exclusive && !d.unknown && len(leftovers) > 0 && d.sync() == nil {
		d.remove(leftovers...)
	}
	return d, nil
}

// Folder is an absolute path.
func (d *Draft) Folder() string { return string(d.folder) }

// Interrupted reports progress, and says why if the save should stop.
func (d *Draft) Interrupted() error { return interrupted(d.ctx) }

// Mark names the state that the draft will hold. It is not 0.
func (d *Draft) Mark() uint64 { return d.stem.mark() }

// Since is the Mark of the folder's checkpoint, or 0 if no delta can follow that.
func (d *Draft) Since() uint64 {
	// Without the lock, another save might remove the chain.
	if d.earlier == nil || d.earlier.Version != formatVersion || len(d.earlier.layers()) > maxDeltas || !d.exclusive {
		return 0
	}
	var latest stem
	for _, files := range d.earlier.layers() {
		latest, _ = splitName(files[keysRole].Name)
		for _, record := range files {
			if info, err := os.Stat(d.path(record.Name)); err != nil || info.Size() != record.Bytes {
				return 0
			}
		}
	}
	return latest.mark()
}

// WriteFeedback calls stream for each holder that has planes, to write them end to end.
func (d *Draft) WriteFeedback(saved *Compression, stream func(holder int, out io.Writer) error) error {
	entries := pointersTo(saved.entries())
	if len(entries) == 0 {
		return nil
	}
	header, _ := encodeHeader(entries)
	return d.writeFile(feedbackRole, d.feedback, func(out io.Writer) error {
		_, err := out.Write(header)
		for i := 0; err == nil && i < len(entries); i++ {
			holder, _ := holderOf(entries[i].key)
			counted := &countingWriter{out: out}
			if err = stream(holder, counted); err == nil && counted.bytes != entries[i].bytes() {
				err = status.Errorf(status.Internal, "cannot save the checkpoint: %s has %d bytes instead of %d", entries[i].name, counted.bytes, entries[i].bytes())
			}
		}
		return err
	})
}

type countingWriter struct {
	out   io.Writer
	bytes int64
}

func (c *countingWriter) Write(data []byte) (int, error) {
	c.bytes += int64(len(data))
	return c.out.Write(data)
}

// Accepts reports whether contents with deltas are worth adding to the chain. They are not if they spare little, or once
// a load would read more of deltas than of the base. The save then compacts the chain, by writing every key whole.
func (d *Draft) Accepts(contents *Contents) bool {
	layers := d.earlier.layers()
	room := layers[0].bytes()
	for _, files := range layers[1:] {
		room -= files.bytes()
	}
	room = min(room, layers[0].bytes()/4*3)
	for i := range contents.Keys {
		for _, plane := range contents.Keys[i].allPlanes() {
			room -= int64(contents.Keys[i].PlaneSpec(plane).Bytes())
		}
	}
	return room >= 0
}

// Intact reads the chain that a delta would follow, and reports whether every checksum holds. A delta on a damaged
// file could never be loaded, while a whole save repairs the folder.
func (d *Draft) Intact() bool {
	for _, files := range d.earlier.layers() {
		for role, record := range files {
			if role == feedbackRole {
				continue // The next save has its own.
			}
			data, err := d.openData(record)
			if err != nil {
				return false
			}
			err = data.verifyWhole(d.ctx)
			data.file.Close()
			if err != nil {
				return false
			}
		}
	}
	return true
}

func unsavable(cause error) error {
	return status.Errorf(status.Argument, "cannot save the checkpoint: %v", cause)
}

// Lay writes the list of keys, and makes the files of their planes at their full sizes.
func (d *Draft) Lay(contents *Contents) error {
	if err := contents.check(); err != nil {
		return unsavable(err)
	}
	listed := newCatalog(contents)
	d.entries = listed.entries()
	d.extends = slices.ContainsFunc(contents.Keys, func(key Key) bool { return key.Delta != nil })
	for _, kind := range []string{weightsRole, stateRole} {
		if err := d.layFiles(kind); err != nil {
			return err
		}
	}
	return d.writeFile(keysRole, nil, listed.encode)
}

// layFiles makes as many files of one kind as its tensors' names need.
func (d *Draft) layFiles(kind string) error {
	rest := d.entries.inFileOrder(kind)
	for number := 1; number == 1 || len(rest) > 0; number++ {
		header, count := encodeHeader(rest)
		out, err := d.createFile(numbered(kind, number, count < len(rest)))
		if err != nil {
			return err
		}
		size := int64(len(header))
		for _, next := range rest[:count] {
			next.out, next.offset = out, size
			size += next.bytes()
		}
		if err := out.allocate(size); err != nil {
			return err
		}
		if err := out.writeAt(header, 0); err != nil {
			return err
		}
		rest = rest[count:]
	}
	return nil
}

func (d *Draft) createFile(role string) (*output, error) {
	out, err := d.newOutput(d.ctx, d.stem.name(role))
	if err == nil {
		d.outputs[role] = out
	}
	return out, err
}

// writeFile is for a file that is written in order. With finished, it is synced at once and recorded there.
func (d *Draft) writeFile(role string, finished layerFiles, fill func(io.Writer) error) error {
	out, err := d.createFile(role)
	if err != nil {
		return err
	}
	buffered := bufio.NewWriterSize(out, bufferBytes)
	if err := fill(buffered); err != nil {
		return err
	}
	if err := buffered.Flush(); err != nil || finished == nil {
		return err
	}
	if finished[role], err = out.finish(); err == nil {
		delete(d.outputs, role)
	}
	return err
}

// Extent is where a key's plane begins. Every byte of every plane must be written once, by anyone and in any order.
func (d *Draft) Extent(key int, plane string) Extent {
	if found := d.entries.find(key, plane); found != nil {
		return Extent{found.out, found.offset}
	}
	return Extent{}
}

// Restart drops what Lay made, and changes the Mark. The next files have new names, so no late writer can reach them.
func (d *Draft) Restart() {
	for role, out := range d.outputs {
		out.file.Close()
		if !d.kept {
			d.remove(d.stem.name(role))
		}
	}
	clear(d.outputs)
	d.stem = newStem()
}

// Commit makes the draft the folder's checkpoint, on disk, and then removes the files that it replaces.
func (d *Draft) Commit() error {
	next, err := d.finishFiles()
	if err != nil {
		return err
	}
	if err := d.replaceManifest(next); err != nil {
		return err
	}
	if d.exclusive {
		d.remove(d.others(next.names())...)
	} else {
		d.remove(d.earlier.names()...) // Any other file may belong to a save in progress.
	}
	return nil
}

func (d *Draft) finishFiles() (next *manifest, err error) {
	files := maps.Clone(d.feedback)
	for _, role := range slices.Sorted(maps.Keys(d.outputs)) {
		if files[role], err = d.outputs[role].finish(); err != nil {
			return nil, err
		}
	}
	next = &manifest{Format: formatName, Version: formatVersion}
	if !d.extends {
		next.Files = files
		return next, nil
	}
	for _, earlier := range d.earlier.layers() {
		earlier = maps.Clone(earlier)
		delete(earlier, feedbackRole) // Each save has all of that.
		next.Chain = append(next.Chain, earlier)
	}
	next.Chain = append(next.Chain, files)
	return next, nil
}

func (d *Draft) replaceManifest(next *manifest) error {
	err := d.writeFile(draftRole, nil, next.encode)
	if err == nil {
		_, err = d.outputs[draftRole].finish()
	}
	if err != nil {
		return err
	}
	if err := d.sync(); err != nil {
		return unwritable(d.Folder(), err)
	}
	if err := interrupted(d.ctx); err != nil {
		return err
	}
	draft := d.path(d.stem.name(draftRole))
	err = os.Rename(draft, d.path(manifestName))
	// A network file system can report failure for a rename that happened. Then the draft is gone.
	if err != nil && os.Remove(draft) == nil {
		return unwritable(d.path(manifestName), err)
	}
	d.kept = true
	if err == nil {
		err = d.sync()
	}
	if err != nil {
		return status.Errorf(status.Resource, "cannot confirm that the checkpoint in %q reached the disk: %v; "+
			"the folder holds either it or the earlier one", d.folder, withoutPath(err))
	}
	return nil
}

// Close removes the files of a draft that was not committed, and lets the next save in.
func (d *Draft) Close() {
	d.Restart()
	if record, found := d.feedback[feedbackRole]; found && !d.kept {
		d.remove(record.Name)
	}
	d.unlock()
}
