package checkpoint

import (
	"os"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/host"
)

func TestAnotherProcessWritesOnlyWithinTheDraftsOwnFiles(t *testing.T) {
	directory, elsewhere := folder(t.TempDir()), folder(t.TempDir())
	draft, err := Begin(t.Context(), string(directory))
	must(t, err)
	defer draft.Close()
	must(t, draft.Lay(matrix(nil)))
	extent, data := draft.Extent(0, Value), planeBytes(matrix(nil), 0, Value)
	good := Target{Folder: draft.Folder(), Machine: Machine(), Offset: extent.Offset}
	good.File, good.Identity = extent.File()
	blank, link := directory.read(t, good.File), newStem().name(weightsRole)
	elsewhere.write(t, good.File, blank)
	must(t, os.Symlink(good.File, directory.path(link)))
	must(t, os.Link(directory.path(good.File), directory.path("notes.txt")))
	names := directory.list(t)

	spoilers := map[string]func(*Target){
		"a copy of the folder": func(to *Target) { to.Folder = string(elsewhere) },
		"a path":               func(to *Target) { to.Folder, to.File = string(elsewhere), "../001/"+to.File },
		"a link":               func(to *Target) { to.File = link },
		"another name":         func(to *Target) { to.File = "notes.txt" },
		"a new file":           func(to *Target) { to.File = newStem().name(weightsRole) },
		"more than fits":       func(to *Target) { to.Offset++ },
	}
	if !host.KeepsWritesOfManyHosts(extent.out.file) {
		spoilers["another host's disk"] = func(to *Target) { to.Machine = "another" }
	}
	for what, spoil := range spoilers {
		to := good
		spoil(&to)
		if _, err := WriteInto(to, data); err == nil {
			t.Errorf("%s was taken", what)
		}
	}
	if !slices.Equal(directory.read(t, good.File), blank) || !slices.Equal(elsewhere.read(t, good.File), blank) || !slices.Equal(directory.list(t), names) {
		t.Fatal("a write that was refused has changed something")
	}
	sum, err := WriteInto(good, data)
	must(t, err)
	extent.Written(len(data), sum)
	must(t, draft.Commit())
	wantHolds(t, directory, matrix(nil))
}
