package worker_test

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/kvstore/reader"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/serve"
	"github.com/gradwire/gradwire/kvstore/storage/table"
	"github.com/gradwire/gradwire/kvstore/versions"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// served gives a reader of a folder that is served until the test ends.
func served(t *testing.T, directory string) *reader.Reader { return serving(t, directory).connect() }

func serving(t *testing.T, directory string) *job {
	j := &job{t: t, rendezvous: "file://" + filepath.Join(t.TempDir(), "served"), layout: layout{1, 0, "auto"}, timeout: patience}
	settings, err := config.ResolveServing(j.arguments(config.Worker, 0), j.getenv)
	check(t, err)
	ctx, stop := context.WithCancel(context.Background())
	ended := make(chan error)
	go func() { ended <- serve.Run(ctx, directory, settings) }()
	t.Cleanup(func() {
		stop()
		check(t, failsWith(<-ended, status.Cancelled))
	})
	return j
}

func TestReadersOfASaveRelayToEachOther(t *testing.T) {
	stores, of := startJob(t, layout{1, 0, "auto"}).open(), floats(1<<19)
	want := zeros(of)
	for i := range of.Elements() {
		tensor.View[float32](want.Data)[i] = float32(i)
	}
	check(t, initKey(stores[0], 0, want).wait())
	j := serving(t, saveAll(t, stores))
	fetch := func() reader.Stats {
		from, got := j.connect(), make([]byte, of.Bytes())
		_, err := from.Fetch(t.Context(), []versions.Array{{Name: "0", Type: "float32", Shape: of.Shape, Data: got}}, 0, patience)
		if err != nil || !bytes.Equal(got, want.Data) {
			t.Fatalf("a fetch gave other values, or %v", err)
		}
		return from.Stats()
	}
	// On a loaded machine a reader may give up on its leader.
	eventually(t, "a reader gets the save from another", func() bool {
		stats := fetch()
		return stats.BytesFromReaders >= uint64(of.Bytes()) && stats.BytesFromServers < uint64(of.Bytes())/10
	})
}

func (m embedding) servedRows(t *testing.T, from *reader.Reader) []float32 {
	ids, rows := make([]int64, m.span), make([]float32, m.span*m.options.Dim)
	for number := range ids {
		ids[number] = m.id(number)
	}
	check(t, from.PullRows(t.Context(), []string{m.key.String()}, idList(ids), list(matrix(rows, m.options.Dim))))
	return rows
}

func TestEachSaveOfAChainIsServedAsTheJobHadIt(t *testing.T) {
	halves := table.Spec{Dim: 7, Initializer: table.Normal, Scale: 1, DType: table.BFloat16}
	model := append(slices.Clone(savedModel), embedding{key: worker.Key{Number: 3}, options: halves, class: "sgd", span: 900, batch: 10})
	dense, grows := model[1], model[2]
	stores, directory := startJob(t, layout{2, 2, "auto"}).open(), t.TempDir()
	trainAll(t, stores, model, 0, 14)
	saveIncrementally(t, stores, directory)
	from := served(t, directory)
	weights := make([]float32, dense.span*dense.options.Dim)
	arrays := []versions.Array{{Name: "dense", Type: "float32", Shape: []int64{int64(dense.span), int64(dense.options.Dim)}, Data: tensor.BytesOf(weights)}}
	for version, deltas := int64(1), 0; version < 7; version++ {
		before := from.Stats().BytesReceived
		fetched, err := from.Fetch(t.Context(), arrays, version-1, patience)
		check(t, err)
		cost := int(from.Stats().BytesReceived - before)
		if fetched != version || !slices.Equal(weights, dense.look(t, stores[0]).rows) || version > 1 && cost > len(weights)/5 {
			t.Fatalf("version %d came as %d, for %d bytes, or with other weights", version, fetched, cost)
		}
		pulled := make([]float32, len(weights))
		check(t, from.Pull(t.Context(), []string{dense.key.String()}, list(matrix(pulled, dense.options.Dim))))
		if !slices.Equal(pulled, weights) {
			t.Errorf("a pull after %d deltas has other weights", deltas)
		}
		for _, m := range model {
			if !slices.Equal(m.servedRows(t, from), m.look(t, stores[0]).rows) {
				t.Errorf("key %v has other rows after %d deltas", m.key, deltas)
			}
		}
		var gone []int64
		for number := range 300 {
			gone = append(gone, grows.id(300*int(version)+number))
		}
		check(t, finished(stores[1].DeleteRows(grows.key, idList(gone)[0])))
		trainAll(t, stores, model, 13+int(version), 14+int(version))
		if deltas = saveIncrementally(t, stores, directory); version == 3 && deltas != 3 {
			t.Fatalf("the chain has %d deltas", deltas)
		}
	}
	names, err := from.Keys(t.Context())
	if slices.Sort(names); err != nil || strings.Join(names, " ") != `"churn" "dense" "grows" 3` {
		t.Errorf("the keys are %v, %v", names, err)
	}
}

func TestNoReadFailsOrMixesSavesWhileTheyReplaceEachOther(t *testing.T) {
	const rows, width = 1500, 1024 // so that a pull takes several requests
	stores, directory := startJob(t, layout{1, 0, "auto"}).open(), t.TempDir()
	value, ids := make([]float32, rows*width), make([]int64, rows)
	for id := range ids {
		ids[id] = int64(id)
	}
	check(t, initKey(stores[0], 0, matrix(value, width)).wait())
	check(t, finished(stores[0].Save(directory)))
	from := served(t, directory)
	var seen [2]atomic.Int64
	var reading sync.WaitGroup
	const last = 4
	for way := range seen {
		reading.Go(func() {
			for out := make([]float32, len(value)); seen[way].Load() < last && !t.Failed(); seen[way].Store(int64(out[0])) {
				var err error
				if way == 0 {
					err = from.Pull(t.Context(), []string{"0"}, list(matrix(out, width)))
				} else {
					err = from.PullRows(t.Context(), []string{"0"}, idList(ids), list(matrix(out, width)))
				}
				if err != nil || out[0] != out[len(out)/2] || out[0] != out[len(out)-1] || int64(out[0]) < seen[way].Load() {
					t.Errorf("a read gave %v to %v after save %d: %v", out[0], out[len(out)-1], seen[way].Load(), err)
				}
			}
		})
	}
	for save := int64(1); save <= last && !t.Failed(); save++ {
		for i := range value {
			value[i] = float32(save)
		}
		check(t, began(stores[0].Push(keys(0), list(matrix(value, width)), 0)).wait())
		check(t, finished(stores[0].Save(directory)))
		eventually(t, "readers move to the save", func() bool { return t.Failed() || min(seen[0].Load(), seen[1].Load()) == save })
	}
	reading.Wait()
}

func TestALongReadOfRowsKeepsToItsSave(t *testing.T) {
	stores, out := startJob(t, layout{1, 0, "auto"}).open(), make([]float32, 1)
	check(t, initKey(stores[0], 0, matrix([]float32{1}, 1)).wait())
	directory := saveAll(t, stores)
	from := served(t, directory)
	var first reads.Route
	check(t, probing(from, func(p *probe) error {
		first = p.attempt.Routes.Partitions[0]
		return nil
	}))
	check(t, began(stores[0].Push(keys(0), list(matrix([]float32{2}, 1)), 0)).wait())
	check(t, finished(stores[0].Save(directory)))
	eventually(t, "new calls read the newer save", func() bool {
		check(t, from.PullRows(t.Context(), []string{"0"}, idList([]int64{0}), list(matrix(out, 1))))
		return out[0] == 2
	})
	check(t, probing(from, func(p *probe) error {
		client, err := p.attempt.Client(first.Address)
		check(t, err)
		rest := reads.ReadRows{Parts: []reads.Rows{{Part: reads.Part{At: first.At}, Count: 1}}, Continues: true}
		if _, err := client.Call(rest, make([]byte, 8), nil, tensor.BytesOf(out)); err != nil || out[0] != 1 {
			t.Errorf("the rest of an earlier call gave %v: %v", out, err)
		}
		return nil
	}))
}

func TestServingHoldsTheFilesOfOnlyAFewSaves(t *testing.T) {
	stores, directory := startJob(t, layout{1, 0, "auto"}).open(), t.TempDir()
	trainAll(t, stores, savedModel, 0, 2)
	check(t, finished(stores[0].SaveIncremental(directory)))
	from, dense := served(t, directory), savedModel[1]
	held := func() (files int) {
		open, _ := filepath.Glob("/proc/self/fd/*")
		for _, descriptor := range open {
			if path, _ := os.Readlink(descriptor); strings.HasPrefix(path, directory) {
				files++
			}
		}
		return files
	}
	for step := 2; step < 14; step++ {
		trainAll(t, stores, savedModel, step, step+1)
		if step%2 == 0 {
			check(t, finished(stores[0].SaveIncremental(directory)))
		} else {
			check(t, finished(stores[0].Save(directory)))
		}
		want := dense.look(t, stores[0]).rows
		eventually(t, "the save is served", func() bool { return slices.Equal(dense.servedRows(t, from), want) })
	}
	// The last is a full save, and each retired one has at most one delta too.
	files, _ := filepath.Glob(filepath.Join(directory, "gradwire-*"))
	eventually(t, "earlier saves are closed", func() bool { return held() > 0 && held() <= 4*len(files) })
}

func TestADamagedSaveIsServedOnlyOnceItIsRepaired(t *testing.T) {
	stores := startJob(t, layout{1, 0, "auto"}).open()
	check(t, initKey(stores[0], 0, vector(1, 1)).wait())
	directory := saveAll(t, stores)
	from, out := served(t, directory), make([]float32, 2)
	arrays := []versions.Array{{Name: "0", Type: "float32", Shape: []int64{2}, Data: tensor.BytesOf(out)}}
	check(t, began(stores[0].Push(keys(0), list(vector(2, 2)), 0)).wait())
	newer := saveAll(t, stores)
	files, _ := filepath.Glob(filepath.Join(newer, "gradwire-*"))
	copyIn := func(damage bool) {
		for _, path := range files {
			content, err := os.ReadFile(path)
			check(t, err)
			if damage && strings.Contains(path, "weights") {
				content = append(bytes.Clone(content[:len(content)-1]), 0)
			}
			check(t, os.WriteFile(filepath.Join(directory, filepath.Base(path)), content, 0o600))
		}
	}
	copyIn(true)
	_, err := from.Fetch(t.Context(), arrays, 1, patience/50)
	check(t, failsWith(err, status.Timeout))
	if version, err := from.Fetch(t.Context(), arrays, 0, patience); err != nil || version != 1 || out[1] != 1 {
		t.Errorf("beside a damaged save, a fetch gave version %d with %v: %v", version, out, err)
	}
	copyIn(false)
	if version, err := from.Fetch(t.Context(), arrays, 1, patience); err != nil || version != 2 || out[1] != 2 {
		t.Errorf("after the repair, a fetch gave version %d with %v: %v", version, out, err)
	}
}
