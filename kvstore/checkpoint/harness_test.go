package checkpoint

import (
	"bytes"
	"context"
	"fmt"
	"hash/crc32"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
)

func spec(dtype tensor.DType, shape ...int64) tensor.Spec {
	return tensor.Spec{DType: dtype, Shape: append([]int64{}, shape...)}
}

func plain(name string, spec tensor.Spec) Key {
	return Key{Named: true, Name: name, Spec: spec, Planes: []string{Value}}
}

// sample is a small checkpoint. Each generation has its own step count and bytes.
func sample(generation uint64) *Contents {
	adam := &Optimizer{"adam", map[string]float64{"lr": 0.1 / 3}}
	return &Contents{Default: adam, Keys: []Key{
		{
			Named: true, Name: "half", Spec: spec(tensor.BFloat16, 3), Optimizer: adam, StateClass: "adam",
			Steps: generation, Planes: []string{Value, Master, "exp_avg", "exp_avg_sq"},
		},
		{Number: math.MinInt64, Spec: spec(tensor.Int64, 2, 1), Planes: []string{Value}},
		plain("empty", spec(tensor.Float32, 0)),
	}}
}

// planeBytes follows from the contents alone, so that any reader can check what it gets.
func planeBytes(contents *Contents, key int, plane string) []byte {
	var seed [32]byte
	copy(seed[:], fmt.Sprint(contents.Keys[0].Steps, key, plane))
	data := make([]byte, contents.Keys[key].PlaneSpec(plane).Bytes())
	_, _ = rand.NewChaCha8(seed).Read(data)
	return data
}

func streamOf(contents *Contents) func(int, string, io.Writer) error {
	return func(key int, plane string, out io.Writer) error {
		_, err := out.Write(planeBytes(contents, key, plane))
		return err
	}
}

func save(directory string, contents *Contents) error {
	return saveWith(context.Background(), directory, contents, streamOf(contents))
}

// saveWith has stream write each plane, the last first.
func saveWith(ctx context.Context, directory string, contents *Contents, stream func(int, string, io.Writer) error) error {
	draft, err := Begin(ctx, directory)
	if err != nil {
		return err
	}
	defer draft.Close()
	if err := draft.Lay(contents); err != nil {
		return err
	}
	for _, next := range slices.Backward(draft.entries) {
		if err := stream(next.key, next.plane, &extentWriter{draft.Extent(next.key, next.plane)}); err != nil {
			return err
		}
	}
	return draft.Commit()
}

type extentWriter struct{ at Extent }

func (w *extentWriter) Write(data []byte) (int, error) {
	err := w.at.Write(data)
	w.at.Offset += int64(len(data))
	return len(data), err
}

// eachPlane lends every plane of the latest save.
func (r *Reader) eachPlane(take func(key int, plane string, in io.Reader) error) error {
	for i := range r.Contents.Keys {
		history := r.History(i)
		for _, plane := range r.Contents.Keys[i].allPlanes() {
			if err := take(i, plane, history[len(history)-1].Plane(plane)); err != nil {
				return err
			}
		}
	}
	return nil
}

// load opens a checkpoint and checks each plane's bytes.
func load(directory string) (*Contents, error) {
	reader, err := Open(context.Background(), directory)
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	return &reader.Contents, reader.eachPlane(func(key int, plane string, in io.Reader) error {
		if data, err := io.ReadAll(in); err != nil || !bytes.Equal(data, planeBytes(&reader.Contents, key, plane)) {
			return fmt.Errorf("plane %s of key %d is wrong (%w)", plane, key, err)
		}
		return nil
	})
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// saved returns a new folder that holds sample(1).
func saved(t testing.TB) folder {
	directory := t.TempDir()
	must(t, save(directory, sample(1)))
	return folder(directory)
}

func wantHolds(t *testing.T, directory folder, want *Contents) {
	t.Helper()
	got, err := load(string(directory))
	must(t, err)
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

func wantError(t *testing.T, err error, code status.Code, parts ...string) {
	t.Helper()
	if status.CodeOf(err) != code {
		t.Fatalf("got %v with code %d, want code %d", err, status.CodeOf(err), code)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Fatalf("%q lacks %q", err, part)
		}
	}
}

func (f folder) list(t testing.TB) (names []string) {
	listing, err := os.ReadDir(string(f))
	must(t, err)
	for _, found := range listing {
		names = append(names, found.Name())
	}
	return names
}

func (f folder) read(t testing.TB, name string) []byte {
	data, err := os.ReadFile(f.path(name))
	must(t, err)
	return data
}

// write changes a file in place. It does not first cut it to nothing, which makes ext4 flush it.
func (f folder) write(t testing.TB, name string, data []byte) {
	file, err := os.OpenFile(f.path(name), os.O_WRONLY|os.O_CREATE, 0o666)
	must(t, err)
	defer file.Close()
	_, err = file.Write(data)
	must(t, err)
	must(t, file.Truncate(int64(len(data))))
}

// nameOf is the latest save's file of a role.
func (f folder) nameOf(role string) string {
	current, _ := f.current()
	return current.layers()[len(current.layers())-1][role].Name
}

// replace writes one of the latest save's files, and a manifest that vouches for it.
func (f folder) replace(t testing.TB, role string, data []byte) {
	current, _ := f.current()
	files := current.layers()[len(current.layers())-1]
	files[role] = fileRecord{files[role].Name, int64(len(data)), checksumText(crc32.Checksum(data, castagnoli))}
	current.CRC32C = ""
	var text bytes.Buffer
	must(t, current.encode(&text))
	f.write(t, manifestName, text.Bytes())
	f.write(t, files[role].Name, data)
}

// wantEditsRefused makes each change of the list of keys in turn, in a way that no checksum catches.
func (f folder) wantEditsRefused(t *testing.T, edits [][3]string) {
	t.Helper()
	original := string(f.read(t, f.nameOf(keysRole)))
	for _, edit := range edits {
		if !strings.Contains(original, edit[0]) {
			t.Fatalf("%s lacks %s", original, edit[0])
		}
		f.replace(t, keysRole, []byte(strings.Replace(original, edit[0], edit[1], 1)))
		wantRefused(t, f, edit[2])
	}
}

func unseal(text []byte) []byte { return text[:len(text)-len(seal(nil))] }

// editManifest makes a change that the checksum does not catch.
func (f folder) editManifest(t *testing.T, old, replacement string) {
	t.Helper()
	body := string(unseal(f.read(t, manifestName)))
	if !strings.Contains(body, old) {
		t.Fatalf("%s lacks %s", body, old)
	}
	f.write(t, manifestName, seal([]byte(strings.Replace(body, old, replacement, 1))))
}
