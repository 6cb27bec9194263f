package checkpoint

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"testing/iotest"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
)

const height, rowBytes = 300, 12

func matrix(delta *Delta) *Contents {
	key := plain("w", spec(tensor.Uint8, height, rowBytes))
	key.Delta = delta
	return &Contents{Keys: []Key{key}}
}

// saveRows saves new values of some rows as a delta, and puts them in want.
func saveRows(t *testing.T, directory folder, want []byte, ids ...int64) {
	var rows []byte
	for _, id := range ids {
		row := bytes.Repeat([]byte{byte(rand.Uint32())}, rowBytes)
		copy(want[id*rowBytes:], row)
		rows = append(rows, row...)
	}
	must(t, saveWith(t.Context(), string(directory), matrix(&Delta{Rows: int64(len(ids))}), func(_ int, plane string, out io.Writer) error {
		_, err := out.Write(map[string][]byte{Value: rows, IDs: tensor.BytesOf(ids)}[plane])
		return err
	}))
}

func savedMatrix(t *testing.T) (folder, []byte) {
	directory := t.TempDir()
	must(t, save(directory, matrix(nil)))
	return folder(directory), planeBytes(matrix(nil), 0, Value)
}

func readMatrix(t *testing.T, directory folder, through func(io.Reader) io.Reader) ([]byte, error) {
	reader, err := Open(t.Context(), string(directory))
	must(t, err)
	defer reader.Close()
	return io.ReadAll(through(reader.Dense(0, Value)))
}

func (f folder) since(t *testing.T) uint64 {
	draft, err := Begin(t.Context(), string(f))
	must(t, err)
	defer draft.Close()
	return draft.Since()
}

func TestDeltasAreLaidOverTheirBaseUntilTheChainIsFull(t *testing.T) {
	directory, want := savedMatrix(t)
	for deltas := range maxDeltas {
		if directory.since(t) == 0 {
			t.Fatalf("a chain of %d deltas takes no more", deltas)
		}
		ids := []int64{0, height - 1}[:deltas%3]
		for _, id := range rand.Perm(height - 2)[:deltas] {
			ids = append(ids, int64(1+id))
		}
		saveRows(t, directory, want, slices.Sorted(slices.Values(ids))...)
		for _, through := range []func(io.Reader) io.Reader{iotest.HalfReader, iotest.OneByteReader} {
			if got, err := readMatrix(t, directory, through); err != nil || !bytes.Equal(got, want) {
				t.Fatalf("delta %d reads wrongly: %v", deltas, err)
			}
		}
	}
	if current, _ := directory.current(); directory.since(t) != 0 || current.Files != nil {
		t.Error("a full chain takes more, or offers its base as the weights")
	}
	must(t, save(string(directory), matrix(nil)))
	wantTidy(t, directory)
}

func TestEveryFileOfAChainIsNeeded(t *testing.T) {
	directory, want := savedMatrix(t)
	saveRows(t, directory, want, 3, 5)
	saveRows(t, directory, want, 5)
	current, _ := directory.current()
	for _, name := range current.names() {
		whole := directory.read(t, name)
		directory.write(t, name, append(slices.Clone(whole[:len(whole)-1]), ^whole[len(whole)-1]))
		wantRefused(t, directory, name, "corrupt")
		must(t, os.Remove(directory.path(name)))
		wantRefused(t, directory, name)
		if directory.since(t) != 0 {
			t.Errorf("a chain that lacks %s takes more", name)
		}
		directory.write(t, name, whole)
	}
	directory.wantEditsRefused(t, [][3]string{
		{`"rows":1`, `"rows":301`, "out of range"},
		{`"rows":1`, `"rows":1,"removed":1`, "out of range"},
		{`"name":"w"`, `"name":"v"`, "does not follow"},
		{`[300,12]`, `[200,12]`, "does not follow"},
	})
}

func TestADeltasRowsMustRise(t *testing.T) {
	directory, want := savedMatrix(t)
	saveRows(t, directory, want, 5, 5)
	_, err := readMatrix(t, directory, iotest.HalfReader)
	wantError(t, err, status.Argument, directory.nameOf(stateRole), "out of order")
}

func TestNamesThatOverflowAHeaderGoToMoreFiles(t *testing.T) {
	defer func(usual int) { headerRoom = usual }(headerRoom)
	headerRoom = 50_000
	directory, contents := folder(t.TempDir()), &Contents{}
	for i := range 2*sectionKeys + 1 {
		key := plain(fmt.Sprint("layer.", i), spec(tensor.Float16, 2))
		key.Planes = []string{Value, Master}
		contents.Keys = append(contents.Keys, key)
	}
	must(t, save(string(directory), contents))
	wantHolds(t, directory, contents)
	if directory.nameOf(weightsRole) != "" || directory.nameOf("weights-3") == "" || directory.nameOf("state-3") == "" {
		t.Errorf("the folder holds %q", directory.list(t))
	}
}
