package worker_test

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/storage/table"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// embedding is a table or a 2-D key, as a test trains it.
type embedding struct {
	key      worker.Key
	options  table.Spec
	dense    bool
	class    string
	settings map[string]float64
	// Pushes draw from ids 0 to span - 1, which a table spreads over all of int64.
	span, batch int
}

func (m embedding) id(number int) int64 {
	if m.dense {
		return int64(number)
	}
	return int64(uint64(number) * 0x9e3779b97f4a7c15)
}

func (m embedding) create(store *worker.Store) (err error) {
	if m.dense {
		err = began(store.Init([]worker.Key{m.key}, list(summed(spec(tensor.Float32, int64(m.span), int64(m.options.Dim)), 1)))).wait()
	} else {
		err = began(store.InitTable(m.key, m.options)).wait()
	}
	if err != nil || m.class == "" {
		return err
	}
	settings, err := optim.New(m.class, m.settings)
	return cmp.Or(err, store.SetOptimizer(settings, []worker.Key{m.key}))
}

func (m embedding) push(store *worker.Store, ids []int64, rows []float32) error {
	return began(store.PushRows([]worker.Key{m.key}, idList(ids), list(matrix(rows, m.options.Dim)), 0)).wait()
}

func (m embedding) pull(store *worker.Store, ids ...int64) ([]float32, error) {
	rows := make([]float32, len(ids)*m.options.Dim)
	return rows, began(store.PullRows([]worker.Key{m.key}, idList(ids), list(matrix(rows, m.options.Dim)), 0)).wait()
}

// train pushes whole numbers, which every order of addition sums alike.
func (m embedding) train(store *worker.Store, first, end int) (err error) {
	for step := first; err == nil && step < end; step++ {
		random := rand.New(rand.NewPCG(uint64(step), uint64(store.Rank)))
		ids, rows := make([]int64, m.batch), make([]float32, m.batch*m.options.Dim)
		for i := range ids {
			ids[i] = m.id(random.IntN(m.span))
		}
		for i := range rows {
			rows[i] = float32(random.IntN(9) - 4)
		}
		err = m.push(store, ids, rows)
	}
	return cmp.Or(err, began(store.Barrier()).wait())
}

// appearance is all that a user can see of an embedding.
type appearance struct {
	rows []float32
	info worker.TableInfo
}

func (m embedding) look(t *testing.T, store *worker.Store) (seen appearance) {
	t.Helper()
	ids := make([]int64, m.span)
	for number := range ids {
		ids[number] = m.id(number)
	}
	var err error
	seen.rows, err = m.pull(store, ids...)
	check(t, err)
	if !m.dense {
		check(t, finished(store.TableInfo(m.key, &seen.info)))
	}
	return seen
}

func (m embedding) wantLooks(t *testing.T, store *worker.Store, want appearance) {
	t.Helper()
	got := m.look(t, store)
	if got.info.Evicted = want.info.Evicted; got.info != want.info || !slices.Equal(got.rows, want.rows) {
		t.Errorf("key %v has other rows or counts: %+v, want %+v", m.key, got.info, want.info)
	}
}

func saveAll(t *testing.T, stores []*worker.Store) (directory string) {
	t.Helper()
	directory = t.TempDir()
	each(t, stores, func(_ int, store *worker.Store) error { return finished(store.Save(directory)) })
	return directory
}

func loadAll(t *testing.T, stores []*worker.Store, directory string) {
	t.Helper()
	each(t, stores, func(_ int, store *worker.Store) error { return finished(store.Load(directory)) })
}

func trainAll(t *testing.T, stores []*worker.Store, model []embedding, first, end int) {
	t.Helper()
	for _, m := range model {
		each(t, stores, func(_ int, store *worker.Store) error {
			if first == 0 {
				if err := m.create(store); err != nil {
					return err
				}
			}
			return m.train(store, first, end)
		})
	}
}

func TestResumingTablesEqualsAnUnbrokenRun(t *testing.T) {
	churning := table.Spec{Dim: 5, Initializer: table.Normal, Scale: 0.1, Seed: math.MaxUint64, AdmitAfter: 3, MaxAge: 3}
	uniform := table.Spec{Dim: 3, Initializer: table.Uniform, Scale: 1}
	primed := map[string]float64{"initial_accumulator_value": 0.5, "lr_decay": 0.1}
	model := []embedding{
		{key: keyNamed("adam"), options: churning, class: "sparse_adam", span: 300, batch: 90},
		{key: keyNamed("row-wise"), options: uniform, class: "rowwise_adagrad", settings: primed, span: 300, batch: 20},
		{key: keyNamed("second slot"), options: uniform, class: "rmsprop", settings: map[string]float64{"centered": 1}, span: 50, batch: 9},
		{key: keyNamed("one row"), options: uniform, class: "ftrl", span: 1, batch: 1},
		{key: keyNamed("widest"), options: table.Spec{Dim: table.MaxWidth}, class: "adam", settings: map[string]float64{"amsgrad": 1}, span: 24, batch: 4},
		{key: worker.Key{Number: 3}, options: uniform, span: 40, batch: 5},
		{key: keyNamed("empty"), options: uniform, class: "adagrad", span: 3},
		{key: keyNamed("dense"), options: table.Spec{Dim: 700}, dense: true, class: "rowwise_adagrad", settings: primed, span: 400, batch: 30},
	}
	unbroken := startJob(t, layout{2, 2, "auto"}).open()
	trainAll(t, unbroken, model, 0, 5)
	directory := saveAll(t, unbroken)
	trainAll(t, unbroken, model, 5, 7)
	var wants []appearance
	for _, m := range model {
		wants = append(wants, m.look(t, unbroken[0]))
	}
	if churn := wants[0].info; churn.Rows == 0 || churn.Candidates == 0 || churn.Evicted == 0 {
		t.Fatalf("admission and eviction are not both at work: %+v", churn)
	}
	resume := func(t *testing.T, stores []*worker.Store) {
		loadAll(t, stores, directory)
		trainAll(t, stores, model, 5, 7)
		for i, m := range model {
			m.wantLooks(t, stores[1], wants[i])
		}
	}
	t.Run("in place", func(t *testing.T) { resume(t, unbroken) })
	onLayouts(t, []layout{{2, 1, "tcp"}, {2, 3, "auto"}, {2, 0, "tcpx3"}}, func(t *testing.T, j *job) { resume(t, j.open()) })
}

// savedTensor reads the weights file as another tool would.
func savedTensor(t *testing.T, directory, name string) []byte {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(directory, "*.weights.safetensors"))
	check(t, err)
	data, err := os.ReadFile(paths[0])
	check(t, err)
	var header map[string]struct {
		Offsets [2]int `json:"data_offsets"`
	}
	start := 8 + int(binary.LittleEndian.Uint64(data))
	check(t, json.Unmarshal(data[8:start], &header))
	return data[start+header[name].Offsets[0] : start+header[name].Offsets[1]]
}

func TestATableOfManyBatchesIsSavedWithEachRowBesideItsID(t *testing.T) {
	m := embedding{key: keyNamed("large"), options: table.Spec{Dim: 2}, span: 600_000}
	ids, rows := make([]int64, m.span), make([]float32, 2*m.span)
	numbers := make(map[int64]float32, m.span)
	for number := range ids {
		ids[number], rows[2*number], rows[2*number+1] = m.id(number), float32(number), -float32(number)
		numbers[m.id(number)] = float32(number)
	}
	stores := startJob(t, layout{1, 0, "auto"}).open(func(options *worker.Options) { options.Type = worker.DistAsync })
	check(t, cmp.Or(m.create(stores[0]), m.push(stores[0], ids, rows)))
	directory := saveAll(t, stores)

	savedRows := tensor.View[float32](savedTensor(t, directory, "large"))
	for i, id := range tensor.View[int64](savedTensor(t, directory, "large/ids")) {
		if number, found := numbers[id]; !found || savedRows[2*i] != number || savedRows[2*i+1] != -number {
			t.Fatalf("row %d, of id %d, is %v", i, id, savedRows[2*i:][:2])
		}
		delete(numbers, id)
	}
	if len(numbers) > 0 {
		t.Fatalf("%d rows were not saved", len(numbers))
	}
	others := startJob(t, layout{1, 3, "tcp"}).open()
	loadAll(t, others, directory)
	m.wantLooks(t, others[0], appearance{rows, m.look(t, stores[0]).info})
}

func TestLoadRefusesAnotherKindOfTableAndChangesNothing(t *testing.T) {
	options := table.Spec{Dim: 2, Initializer: table.Normal, Scale: 1, Seed: 1}
	bystander := embedding{key: keyNamed("a"), options: options, span: 20, batch: 9}
	subject := embedding{key: keyNamed("b"), options: options, span: 1}
	changed := func(change func(*embedding)) embedding {
		other := subject
		change(&other)
		return other
	}
	dense := changed(func(m *embedding) { m.dense = true })
	j := startJob(t, layout{2, 0, "auto"})
	for _, pair := range [][2]embedding{
		{subject, dense}, {dense, subject},
		{subject, changed(func(m *embedding) { m.options.Dim = 3 })},
		{subject, changed(func(m *embedding) { m.options.Height = 9 })},
	} {
		savers, loaders := j.open(), j.open()
		trainAll(t, savers, []embedding{bystander, pair[0]}, 0, 1)
		trainAll(t, loaders, []embedding{bystander, pair[1]}, 0, 2)
		directory, before := saveAll(t, savers), bystander.look(t, loaders[0])
		each(t, loaders, func(_ int, store *worker.Store) error {
			return failsWith(finished(store.Load(directory)), status.Mismatch, `key "b"`, "a table of dim", "nothing was loaded")
		})
		bystander.wantLooks(t, loaders[1], before)
	}
}

func TestLoadRefusesATableOnDiskWithoutStorageAndChangesNothing(t *testing.T) {
	m := embedding{key: keyNamed("t"), options: table.Spec{Dim: 4, MaxMemory: 1 << 20}, span: 20, batch: 9}
	j := startJob(t, layout{2, 0, "auto"})
	j.storage = t.TempDir()
	savers, loaders := j.open(), startJob(t, layout{2, 0, "auto"}).open()
	trainAll(t, savers, []embedding{m}, 0, 1)
	directory, want := saveAll(t, savers), m.look(t, savers[0])
	each(t, loaders, func(_ int, store *worker.Store) error {
		return failsWith(finished(store.Load(directory)), status.Config, "GRADWIRE_STORAGE", "nothing was loaded")
	})
	m.options.MaxMemory = 0
	each(t, loaders, func(_ int, store *worker.Store) error { return m.create(store) })
	loadAll(t, loaders, directory)
	if !slices.Equal(m.look(t, loaders[1]).rows, want.rows) {
		t.Error("the table in memory has other rows")
	}
}

func TestTheStoresLimitsOutlastALoad(t *testing.T) {
	j := startJob(t, layout{1, 0, "auto"})
	m, savers := embedding{key: keyNamed("t"), options: table.Spec{Dim: 1, AdmitAfter: 5}}, j.open()
	// Id 1 is admitted, and id 2 has occurred three times.
	check(t, cmp.Or(m.create(savers[0]), m.push(savers[0], []int64{1, 1, 1, 1, 1, 2, 2, 2}, []float32{1, 1, 1, 1, 1, 1, 1, 1})))
	directory := saveAll(t, savers)
	for _, admitAfter := range []int64{0, 2} {
		loaders := j.open()
		m.options = table.Spec{Dim: 1, AdmitAfter: admitAfter, MaxRows: 2}
		check(t, m.create(loaders[0]))
		loadAll(t, loaders, directory)
		check(t, m.push(loaders[0], []int64{2}, []float32{7}))
		rows, err := m.pull(loaders[0], 1, 2)
		if info := m.look(t, loaders[0]).info; err != nil || !slices.Equal(rows, []float32{5, 7}) || info.Options != m.options || info.Candidates != 0 {
			t.Errorf("got rows %v of %+v, and error %v", rows, info, err)
		}
	}
}

func TestRowWiseStateHasOneElementARow(t *testing.T) {
	m := embedding{key: keyNamed("w"), options: table.Spec{Dim: 1000}, dense: true, class: "rowwise_adagrad", span: 200,
		settings: map[string]float64{"lr": 1}}
	store := startJob(t, layout{1, 2, "auto"}).open()[0]
	check(t, m.create(store))
	sums := make([]float32, m.span)
	for row := range sums {
		sums[row] = float32(row)
	}
	planes := func(data []float32) worker.Planes {
		return worker.Planes{Names: []string{"sum"}, Tensors: list(tensor.Tensor{Spec: floats(len(data)), Data: tensor.BytesOf(data)})}
	}
	check(t, finished(store.WriteState(m.key, m.class, 4, planes(sums))))
	check(t, m.push(store, []int64{199}, slices.Repeat([]float32{3}, 1000)))
	got := make([]float32, m.span)
	check(t, finished(store.ReadState(m.key, planes(got))))
	if sums[199] += 9; !slices.Equal(got, sums) {
		t.Errorf("got %v, want %v", got, sums)
	}
	whole := worker.Planes{Names: []string{"sum"}, Tensors: list(zeros(spec(tensor.Float32, 200, 1000)))}
	check(t, failsWith(finished(store.ReadState(m.key, whole)), status.Argument, "is float32 (200,)"))
	check(t, initKey(store, 0, zeros(floats(4))).wait())
	check(t, failsWith(finished(store.WriteState(keys(0)[0], m.class, 1, worker.Planes{})), status.Argument, "no rows"))
}

func TestTablesHaveNoPlanesAndDenseKeysNoTableInfo(t *testing.T) {
	store, m := startJob(t, layout{1, 0, "auto"}).open()[0], embedding{key: keyNamed("t"), options: table.Spec{Dim: 1}}
	check(t, cmp.Or(m.create(store), initKey(store, 0, zeros(floats(4))).wait()))
	check(t, failsWith(finished(store.StateInfo(m.key, new(worker.StateInfo))), status.Argument, `key "t" is a table`))
	check(t, failsWith(finished(store.ReadState(m.key, worker.Planes{})), status.Argument, `key "t" is a table`))
	check(t, failsWith(finished(store.WriteState(m.key, "", 0, worker.Planes{})), status.Argument, `key "t" is a table`))
	check(t, failsWith(finished(store.TableInfo(keys(0)[0], new(worker.TableInfo))), status.Argument, "key 0", "not a table"))
	check(t, began(store.Barrier()).wait())
}

// The fixture is never regenerated. Each of its tables had two rounds, in which every gradient was 1:
//
//	"adam"    dim 2, sparse_adam(lr=0.125), admit_after 2, max_age 2: ids [-1, -1, 5, 5], then [-1, -1, 2^40]
//	7         dim 3, rowwise_adagrad(lr=0.5), normal(seed 42):        ids [0], then [0]
func TestTheFirstFormatOfTablesOpensForEver(t *testing.T) {
	stores := startJob(t, layout{1, 2, "auto"}).open()
	loadAll(t, stores, "../../tests/fixtures/checkpoint-v1-tables")
	wantRows := func(m embedding, ids []int64, want ...float64) {
		t.Helper()
		got, err := m.pull(stores[0], ids...)
		check(t, err)
		if !slices.EqualFunc(got, want, func(a float32, b float64) bool { return math.Abs(float64(a)-b) < 1e-5 }) {
			t.Errorf("ids %v of key %v are %v, want %v", ids, m.key, got, want)
		}
	}
	adam := embedding{key: keyNamed("adam"), options: table.Spec{Dim: 2}}
	wantRows(adam, []int64{-1, 5, 1 << 40}, -0.25, -0.25, -0.125, -0.125, 0, 0)
	// Id -1 steps by the rate, as under any constant gradient. Id 5 expires, and 2^40 is admitted at step 3.
	check(t, adam.push(stores[0], []int64{-1, 1 << 40}, []float32{2, 2, 1, 1}))
	late := -0.125 * 0.1 / (1 - 0.9*0.9*0.9) / math.Sqrt(0.001/(1-0.999*0.999*0.999))
	wantRows(adam, []int64{-1, 5, 1 << 40}, -0.375, -0.375, 0, 0, late, late)

	rowWise := embedding{key: keys(7)[0], options: table.Spec{Dim: 3}}
	first := make([]float32, 6)
	table.New(table.Spec{Dim: 3, Initializer: table.Normal, Scale: 1, Seed: 42}, 1).Read([]int64{0, 1}, first)
	var want []float64
	for i, value := range first {
		if want = append(want, float64(value)); i < 3 {
			want[i] -= 0.5 * (1 + 1/math.Sqrt(2) + 1/math.Sqrt(3))
		}
	}
	check(t, rowWise.push(stores[0], []int64{0}, []float32{1, 1, 1}))
	wantRows(rowWise, []int64{0, 1}, want...)
}
