package checkpoint

import (
	"context"
	"errors"
	"io"
	"math"
	"os"
	"os/exec"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
)

// filesAtRest counts the lock, the manifest and the data files.
const filesAtRest = 2 + fileCount

const fileCount = 3

func wantTidy(t *testing.T, directory folder) {
	t.Helper()
	if names := directory.list(t); len(names) != filesAtRest {
		t.Fatalf("the folder holds %q", names)
	}
}

func TestRoundTrip(t *testing.T) {
	contents := sample(math.MaxInt64)
	for dtype := tensor.Float32; dtype.Valid(); dtype++ {
		contents.Keys = append(contents.Keys, plain(dtype.String(), spec(dtype, 3)), plain("0-d "+dtype.String(), spec(dtype)))
	}
	contents.Keys = append(contents.Keys, plain("large", spec(tensor.Uint8, 2*bufferBytes+5)), Key{
		Number: 3, Spec: spec(tensor.Float64, 2), Optimizer: contents.Default,
		StateClass: "sgd", Planes: []string{Value, "momentum_buffer"},
	})
	directory := folder(t.TempDir() + "/made/on/demand/")
	for _, contents := range []*Contents{contents, {}} {
		must(t, save(string(directory), contents))
		wantHolds(t, directory, contents)
		wantTidy(t, directory)
	}
}

func TestTensorNames(t *testing.T) {
	contents := &Contents{Keys: []Key{{Number: 3}, {Number: -4}}}
	for _, name := range []string{"3", "3#1", "__metadata__", "a/../b", "", "\xff", "\xfe", "<\x00\"é>"} {
		contents.Keys = append(contents.Keys, Key{Named: true, Name: name})
	}
	want := []string{"3#2", "-4", "3", "3#1", "__metadata__#1", "a/../b", "", "\uFFFD", "\uFFFD#1", "<\x00\"é>"}
	if got := nameTensors(contents.Keys); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAnyKeysRoundTrip(t *testing.T) {
	directory := t.TempDir()
	piece := rapid.SampledFrom([]string{"3", "#1", "/", "master", "__metadata__", "\xff", "\uFFFD", "\x00", "\"", "\u2028"})
	key := rapid.Custom(func(t *rapid.T) Key {
		key := Key{Spec: spec(tensor.Float16, rapid.Int64Range(0, 2).Draw(t, "length")), Planes: []string{Value, Master}}
		if key.Named = rapid.Bool().Draw(t, "named"); !key.Named {
			key.Number = rapid.Int64Range(2, 4).Draw(t, "number")
			return key
		}
		for _, text := range rapid.SliceOfN(piece, 0, 3).Draw(t, "name") {
			key.Name += text
		}
		return key
	})
	rapid.Check(t, func(t *rapid.T) {
		want := &Contents{Keys: rapid.SliceOfNDistinct(key, 1, 20, func(k Key) string { return k.Label() }).Draw(t, "keys")}
		if err := save(directory, want); err != nil {
			t.Fatal(err)
		}
		if got, err := load(directory); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("got %+v and %v", got, err)
		}
	})
}

func TestNothingIsSavedThatWouldNotOpen(t *testing.T) {
	directory := saved(t)
	for want, spoil := range map[string]func(*Contents){
		"appears twice":      func(c *Contents) { c.Keys[2].Name = "half" },
		"do not start with":  func(c *Contents) { c.Keys[0].Planes = nil },
		"not a 16-bit float": func(c *Contents) { c.Keys[0].Spec.DType = tensor.Float32 },
		"no state called":    func(c *Contents) { c.Keys[0].StateClass = "sgd" },
		"lion":               func(c *Contents) { c.Default = &Optimizer{Class: "lion"} },
	} {
		contents := sample(2)
		spoil(contents)
		wantError(t, save(string(directory), contents), status.Argument, want)
	}
	wantError(t, save("", sample(2)), status.Argument, "empty")
	wantHolds(t, directory, sample(1))
}

func TestAFailedStreamKeepsTheEarlierCheckpoint(t *testing.T) {
	directory, contents := saved(t), sample(2)
	for code, last := range map[status.Code]func(cancel func(), out io.Writer) error{
		status.PeerLost:  func(func(), io.Writer) error { return status.Errorf(status.PeerLost, "server 1 died") },
		status.Internal:  func(_ func(), out io.Writer) error { _, err := out.Write([]byte("extra")); return err },
		status.Cancelled: func(cancel func(), _ io.Writer) error { cancel(); return nil },
	} {
		ctx, cancel := context.WithCancel(t.Context())
		err := saveWith(ctx, string(directory), contents, func(key int, plane string, out io.Writer) error {
			must(t, streamOf(contents)(key, plane, out))
			if plane == Value && key == 0 {
				return last(cancel, out)
			}
			return nil
		})
		cancel()
		wantError(t, err, code)
		wantHolds(t, directory, sample(1))
		wantTidy(t, directory)
	}
}

func TestAFullDiskKeepsTheEarlierCheckpoint(t *testing.T) {
	// The limit on file sizes would hit go test's own log too, so this runs in a process that keeps none.
	if os.Getenv("LIMIT_FILE_SIZES") == "" {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), "LIMIT_FILE_SIZES=1")
		if output, err := child.CombinedOutput(); err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()) {
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}
	directory, large := saved(t), sample(2)
	large.Keys[0].Spec = spec(tensor.BFloat16, bufferBytes)
	var original unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_FSIZE, &original))
	for _, test := range []struct {
		contents *Contents
		limit    uint64
		file     string
	}{
		{large, bufferBytes, "weights.safetensors"},
		{large, 3 * bufferBytes, "state.safetensors"},
		{sample(2), 400, "keys.jsonl"},
		{&Contents{}, 200, "manifest.tmp"},
	} {
		must(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: test.limit, Max: original.Max}))
		err := save(string(directory), test.contents)
		must(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &original))
		wantError(t, err, status.Resource, test.file, "too large")
		wantHolds(t, directory, sample(1))
		wantTidy(t, directory)
	}
	wantError(t, save(directory.path(manifestName), sample(2)), status.Resource, "not a directory")
}

func TestOnlyLeftoversAreRemoved(t *testing.T) {
	directory := saved(t)
	stem := newStem()
	others := []string{"model.safetensors", "manifest.json", "gradwire-best.weights.safetensors", stem.name(weightsRole) + ".bak"}
	for _, name := range append([]string{stem.name(draftRole), stem.name("state-2"), stem.name(keysRole)}, others...) {
		directory.write(t, name, []byte(name))
	}
	must(t, save(string(directory), sample(2)))
	for _, name := range others {
		must(t, os.Remove(directory.path(name)))
	}
	wantTidy(t, directory)
}

func TestAFailedSaveKeepsTheFilesOfANewerFormat(t *testing.T) {
	directory := saved(t)
	directory.editManifest(t, `"version":2`, `"version":3`)
	before := directory.list(t)
	err := saveWith(t.Context(), string(directory), sample(2), func(int, string, io.Writer) error { return io.ErrClosedPipe })
	if after := directory.list(t); !errors.Is(err, io.ErrClosedPipe) || !slices.Equal(before, after) {
		t.Errorf("got %v, and %q became %q", err, before, after)
	}
}

func TestSaversAndReadersAtOnce(t *testing.T) {
	directory := saved(t)
	var savers, readers sync.WaitGroup
	saving, done := context.WithCancel(t.Context())
	for saver := range uint64(3) {
		savers.Go(func() {
			for round := range uint64(10) {
				if err := save(string(directory), sample(10*saver+round)); err != nil {
					t.Error(err)
				}
			}
		})
	}
	readers.Go(func() {
		for saving.Err() == nil {
			if _, err := load(string(directory)); err != nil {
				t.Error(err)
			}
		}
	})
	savers.Wait()
	done()
	readers.Wait()
	wantTidy(t, directory)
}

func TestWaitingForAnotherSaverEnds(t *testing.T) {
	directory := saved(t)
	unlock, _, err := directory.lock(t.Context())
	must(t, err)
	defer unlock()
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	wantError(t, saveWith(ctx, string(directory), sample(2), streamOf(sample(2))), status.Timeout, "another save")
}

// The child saves for ever, and prints a byte after its first save.
func TestAKillAtAnyMomentLeavesACheckpoint(t *testing.T) {
	const variable = "CHECKPOINT_TEST_FOLDER"
	if directory := os.Getenv(variable); directory != "" {
		for generation := uint64(2); ; generation++ {
			must(t, save(directory, sample(generation)))
			os.Stdout.WriteString(".")
		}
	}
	directory := saved(t)
	for attempt := range 25 {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), variable+"="+string(directory))
		progress, err := child.StdoutPipe()
		must(t, err)
		must(t, child.Start())
		_, err = progress.Read(make([]byte, 1))
		must(t, err)
		time.Sleep(time.Duration(attempt) * 170 * time.Microsecond)
		must(t, child.Process.Kill())
		_ = child.Wait()
		contents, err := load(string(directory))
		must(t, err)
		if names := directory.list(t); contents.Keys[0].Steps < 2 || len(names) > filesAtRest+fileCount+1 {
			t.Fatalf("generation %d, in %q", contents.Keys[0].Steps, names)
		}
	}
	must(t, save(string(directory), sample(1)))
	wantTidy(t, directory)
}
