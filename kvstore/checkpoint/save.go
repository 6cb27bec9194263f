package checkpoint

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"

	"github.com/gradwire/gradwire/core/base/status"
)

// Save replaces the checkpoint in directory, which it creates if need be. It calls stream once for
// each plane, to write exactly that plane's bytes; key is an index into contents.Keys, or is from FeedbackPlane.
//
// Everything goes to new files, and one rename of the manifest commits them. So whenever Save
// fails or is killed, the directory holds the earlier checkpoint or the new one, whole.
func Save(ctx context.Context, directory string, contents *Contents,
	stream func(key int, plane string, out io.Writer) error,
) error {
	if directory == "" {
		return status.Errorf(status.Argument, "cannot save the checkpoint: the folder's name is empty")
	}
	s := &saver{folder: folder(directory), stem: newStem(), stream: stream}
	if err := s.plan(contents); err != nil {
		return unsavable(err)
	}
	if err := s.create(); err != nil {
		return unwritable(directory, err)
	}
	unlock, exclusive, err := s.lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()

	earlier, known := s.currentFiles()
	// A killed save may have left files that take the room this one needs. It may also have left
	// its rename unsynced, and until that is durable the files that it replaced are still needed.
	if exclusive && known && s.sync() == nil {
		s.sweep(earlier)
	}
	if err := s.commit(ctx); err != nil {
		return err
	}
	if exclusive {
		s.sweep(s.dataNames())
	} else {
		s.remove(earlier...) // Any other file may belong to a save in progress.
	}
	return nil
}

// saver is one call of Save.
type saver struct {
	folder
	stem     string
	stream   func(key int, plane string, out io.Writer) error
	keys     []Key
	entries  [fileCount][]entry
	headers  [fileCount][]byte
	manifest manifest
}

func unsavable(cause error) error {
	return status.Errorf(status.Argument, "cannot save the checkpoint: %v", cause)
}

// plan does all that needs no disk.
func (s *saver) plan(contents *Contents) (err error) {
	if err := contents.check(); err != nil {
		return err
	}
	listed := newCatalog(contents)
	s.keys = contents.Keys
	s.entries = listed.entries()
	for kind, entries := range s.entries {
		if s.headers[kind], err = encodeHeader(entries); err != nil {
			return err
		}
	}
	s.manifest = manifest{Format: formatName, Version: formatVersion}
	s.manifest.Sections, err = listed.encode()
	return err
}

func (s *saver) dataNames() (names []string) {
	for _, suffix := range fileSuffixes {
		names = append(names, s.stem+suffix)
	}
	return names
}

func (s *saver) commit(ctx context.Context) error {
	draft := s.stem + draftSuffix
	if err := s.writeFiles(ctx, draft); err != nil {
		s.remove(append(s.dataNames(), draft)...)
		return err
	}
	if err := os.Rename(s.path(draft), s.path(manifestName)); err != nil {
		// A network file system can report failure for a rename that happened. Then the draft is gone.
		if os.Remove(s.path(draft)) == nil {
			s.remove(s.dataNames()...)
			return unwritable(s.path(manifestName), err)
		}
		return s.unconfirmed(err)
	}
	if err := s.sync(); err != nil {
		return s.unconfirmed(err)
	}
	return nil
}

// unconfirmed is for when either manifest may be the one on disk, so that both sets of files stay.
func (s *saver) unconfirmed(cause error) error {
	return status.Errorf(status.Resource, "cannot confirm that the checkpoint in %q reached the disk: %v; "+
		"the folder holds either it or the earlier one", s.folder, withoutPath(cause))
}

// writeFiles makes the data files and the manifest's draft durable, names included.
func (s *saver) writeFiles(ctx context.Context, draft string) (err error) {
	records := s.manifest.records()
	for kind, name := range s.dataNames() {
		*records[kind], err = s.writeFile(ctx, name, func(out *bufio.Writer) error { return s.writeTensors(kind, out) })
		if err != nil {
			return err
		}
	}
	text, err := s.manifest.encode()
	if err != nil {
		return unsavable(err)
	}
	_, err = s.writeFile(ctx, draft, func(out *bufio.Writer) error {
		_, err := out.Write(text)
		return err
	})
	if err != nil {
		return err
	}
	if err := s.sync(); err != nil {
		return unwritable(string(s.folder), err)
	}
	return interrupted(ctx)
}

func (s *saver) writeTensors(kind int, out io.Writer) error {
	if _, err := out.Write(s.headers[kind]); err != nil {
		return err
	}
	for _, entry := range s.entries[kind] {
		plane := &planeWriter{out: out}
		err := s.stream(entry.key, entry.plane, plane)
		switch {
		case plane.err != nil:
			return plane.err
		case err != nil:
			return err
		case plane.bytes != entry.bytes():
			return status.Errorf(status.Internal, "cannot save the checkpoint: %s gave %d bytes instead of %d",
				s.describe(entry), plane.bytes, entry.bytes())
		}
	}
	return nil
}

func (s *saver) describe(entry entry) string {
	if _, isFeedback := HolderOf(entry.key); isFeedback {
		return entry.name
	}
	return fmt.Sprintf("plane %q of key %s", entry.plane, s.keys[entry.key].label())
}

// planeWriter counts bytes, and remembers the disk's error whatever the caller makes of it.
type planeWriter struct {
	out   io.Writer
	bytes int64
	err   error
}

func (p *planeWriter) Write(data []byte) (written int, err error) {
	if p.err == nil {
		written, p.err = p.out.Write(data)
		p.bytes += int64(written)
	}
	return written, p.err
}
