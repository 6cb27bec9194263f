package checkpoint

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os"
	"reflect"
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
	data := make([]byte, contents.Keys[key].planeSpec(plane).Bytes())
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
	return Save(context.Background(), directory, contents, streamOf(contents))
}

// load opens a checkpoint and checks that each plane comes once, with the right bytes.
func load(directory string) (*Contents, error) {
	reader, err := Open(context.Background(), directory)
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	contents, pending := &reader.Contents, map[string]bool{}
	for i, key := range contents.Keys {
		for _, plane := range key.allPlanes() {
			pending[fmt.Sprint(i, plane)] = true
		}
	}
	err = reader.Stream(context.Background(), func(key int, plane string, in io.Reader) error {
		data, err := io.ReadAll(in)
		if err != nil || !pending[fmt.Sprint(key, plane)] || !bytes.Equal(data, planeBytes(contents, key, plane)) {
			return fmt.Errorf("plane %s of key %d is wrong or repeated (%w)", plane, key, err)
		}
		delete(pending, fmt.Sprint(key, plane))
		return nil
	})
	if err == nil && len(pending) > 0 {
		err = fmt.Errorf("planes never came: %v", pending)
	}
	return contents, err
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

func (f folder) weightsName() string {
	names, _ := f.currentFiles()
	return names[weightsFile]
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
