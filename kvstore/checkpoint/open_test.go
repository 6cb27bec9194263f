package checkpoint

import (
	"bytes"
	"io"
	"os"
	"runtime"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
)

func wantRefused(t *testing.T, directory folder, parts ...string) {
	t.Helper()
	_, err := Open(t.Context(), string(directory))
	wantError(t, err, status.Argument, parts...)
}

func skipPlane(_ int, _ string, in io.Reader) error {
	_, err := io.Copy(io.Discard, in)
	return err
}

func TestEveryByteOfEveryFileIsChecked(t *testing.T) {
	directory := saved(t)
	current, _ := directory.current()
	for _, name := range append(current.names(), manifestName) {
		whole := directory.read(t, name)
		for i := range whole {
			flipped := slices.Clone(whole)
			flipped[i] ^= 1 << (i % 8)
			directory.write(t, name, flipped)
			wantRefused(t, directory, name, "corrupt")
			directory.write(t, name, whole[:i])
			wantRefused(t, directory, name, "truncated")
		}
		directory.write(t, name, append(slices.Clone(whole), '\n'))
		wantRefused(t, directory, name, "corrupt")
		must(t, os.Remove(directory.path(name)))
		wantRefused(t, directory, name)
		must(t, unix.Mkfifo(directory.path(name), 0o600))
		wantRefused(t, directory, name, "not a regular file")
		must(t, os.Remove(directory.path(name)))
		directory.write(t, name, whole)
	}
	wantHolds(t, directory, sample(1))
}

func TestWhatIsNotACheckpoint(t *testing.T) {
	directory := folder(t.TempDir())
	wantRefused(t, "", "empty")
	wantRefused(t, directory, "no checkpoint", string(directory))
	wantRefused(t, directory+"/absent", "no checkpoint")
	directory.write(t, manifestName, []byte(`{"epoch": 3}`))
	wantRefused(t, directory, "not a gradwire manifest")
	must(t, os.Truncate(directory.path(manifestName), maxManifestBytes+1))
	wantRefused(t, directory, "too large")
}

func TestManifestsWithAGoodChecksum(t *testing.T) {
	directory := saved(t)
	original, weights := directory.read(t, manifestName), directory.nameOf(weightsRole)
	for _, test := range [][3]string{
		{`"version":2`, `"version":3,"shards":[]`, "version 3, and this release reads up to 2"},
		{`"version":2`, `"version":0`, "no valid format version"},
		{`"version":2`, `"version":1`, "not those of version 1"},
		{`"version":2`, `"version":2,"chain":[]`, "not those of version 2"},
		{weights, "../" + weights, "not a checkpoint's"},
		{weights, directory.path(weights), "not a checkpoint's"},
		{weights, weights + "/../" + weights, "not a checkpoint's"},
		{weights, weights + `\n`, "not a checkpoint's"},
	} {
		directory.write(t, manifestName, original)
		directory.editManifest(t, test[0], test[1])
		wantRefused(t, directory, test[2])
	}
}

func TestListsOfKeysWithAGoodChecksum(t *testing.T) {
	saved(t).wantEditsRefused(t, [][3]string{
		{`{"type":"dense"`, `{"type":"table"`, `section of type "table"`},
		{`{"type":"dense"`, `{"type":"default_optimizer","optimizer":{"class":"sgd"}}` + "\n" + `{"type":"dense"`, "extra section"},
		{`"steps":1`, `"steps":1,"delta":{"rows":0}`, "does not follow"},
		{`"steps":1`, `"steps":1,"residual":true`, `unknown field "residual"`},
		{`"steps":1`, `"steps":-1`, "malformed"},
		{`"steps":1`, `"steps":9223372036854775808`, "out of range"},
		{`"name":"half"`, `"name":"half","number":1`, "exactly one"},
		{`"name":"empty"`, `"name":"half"`, "appears twice"},
		{`"tensor":"empty"`, `"tensor":"half"`, "share the tensor"},
		{`"tensor":"empty"`, `"tensor":"other"`, `"empty", which no key has`},
		{`"BF16"`, `"F8_E4M3"`, "dtype"},
		{`"BF16"`, `"F16"`, "is not float16 (3,)"},
		{`"BF16"`, `"I16"`, "cannot have optimizer state"},
		{`[2,1]`, `[1,2]`, "is not int64 (1, 2)"},
		{`[2,1]`, `[4294967296,4294967296]`, "over the limit"},
		{`"lr":`, `"lr":-`, "lr"},
		{`"class":"adam"`, `"class":"lion"`, "lion"},
		{`"state_class":"adam"`, `"state_class":"lion"`, "lion"},
		{`,"exp_avg_sq"`, `,"exp_avg"`, "appears twice"},
		{`,"exp_avg_sq"`, ``, `"half/exp_avg_sq", which no key has`},
	})
}

func TestHeadersWithAGoodChecksum(t *testing.T) {
	directory := saved(t)
	name := directory.nameOf(weightsRole)
	whole := directory.read(t, name)
	for want, weights := range map[string][]byte{
		"no safetensors header": whole[:7],
		"header claims":         append(bytes.Repeat([]byte{0xff}, lengthBytes), whole[lengthBytes:]...),
		"malformed":             bytes.Replace(whole, []byte(`{"`), []byte(`["`), 1),
		"wrong offsets":         bytes.Replace(whole, []byte("[16,22]"), []byte("[15,21]"), 1),
		`"half" has the wrong`:  whole[:len(whole)-1],
		"after its last tensor": append(slices.Clone(whole), 0),
	} {
		directory.replace(t, weightsRole, weights)
		wantRefused(t, directory, name, want)
	}
}

func TestAReaderOutlivesItsFilesButNotTheirDamage(t *testing.T) {
	directory := saved(t)
	reader, err := Open(t.Context(), string(directory))
	must(t, err)
	defer reader.Close()
	name := directory.nameOf(weightsRole)
	must(t, os.Link(directory.path(name), directory.path("alias")))
	must(t, save(string(directory), sample(2)))
	must(t, reader.eachPlane(skipPlane))

	data := directory.read(t, "alias")
	data[len(data)-1]++
	directory.write(t, "alias", data)
	wantError(t, reader.eachPlane(skipPlane), status.Argument, name, "corrupt")
	directory.write(t, "alias", data[:len(data)-1])
	wantError(t, reader.eachPlane(skipPlane), status.Argument, name, "truncated")
}

func TestMemoryDoesNotGrowWithTheData(t *testing.T) {
	directory, block := t.TempDir(), make([]byte, 1<<20)
	contents := &Contents{Keys: []Key{plain("large", spec(tensor.Uint8, 48, 1<<20))}}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	must(t, saveWith(t.Context(), directory, contents, func(_ int, _ string, out io.Writer) (err error) {
		for i := 0; i < 48 && err == nil; i++ {
			_, err = out.Write(block)
		}
		return err
	}))
	reader, err := Open(t.Context(), directory)
	must(t, err)
	defer reader.Close()
	must(t, reader.eachPlane(skipPlane))
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; allocated > 10<<20 {
		t.Errorf("%d bytes were allocated", allocated)
	}
}

// FuzzOpen repairs the checksums, which would otherwise stop every mutation at the door.
func FuzzOpen(f *testing.F) {
	directory := saved(f)
	f.Add(directory.read(f, directory.nameOf(keysRole)), directory.read(f, directory.nameOf(weightsRole)))
	f.Fuzz(func(t *testing.T, keys, weights []byte) {
		directory.replace(t, keysRole, keys)
		directory.replace(t, weightsRole, weights)
		reader, err := Open(t.Context(), string(directory))
		if err != nil {
			wantError(t, err, status.Argument, string(directory))
			return
		}
		defer reader.Close()
		must(t, reader.eachPlane(func(key int, plane string, in io.Reader) error {
			count, err := io.Copy(io.Discard, in)
			if want := reader.Contents.Keys[key].PlaneSpec(plane); count != int64(want.Bytes()) {
				t.Errorf("%d bytes came for %v", count, want)
			}
			return err
		}))
	})
}
