package worker_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/storage/table"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// rowCall is a push or a pull, of whole values if ids is nil.
type rowCall struct {
	push       bool
	ids        []int64
	data, want []float32
}

// rowModel is a key of whole numbers, which every order of addition sums alike.
type rowModel struct {
	*rand.Rand
	height, width int
	hashed        bool
	values        []float32
}

func (m *rowModel) drawIDs() []int64 {
	ids := make([]int64, []int{0, 1, 7, 900}[m.IntN(4)])
	for i := range ids {
		ids[i] = int64(m.IntN(1 + m.IntN(m.height)))
	}
	return ids
}

func (m *rowModel) row(id int64) []float32 { return m.values[int(id)*m.width:][:m.width] }

func (m *rowModel) drawPull() rowCall {
	if !m.hashed && m.IntN(3) == 0 {
		return rowCall{data: make([]float32, len(m.values)), want: slices.Clone(m.values)}
	}
	call := rowCall{ids: m.drawIDs()}
	for _, id := range call.ids {
		call.want = append(call.want, m.row(id)...)
	}
	call.data = make([]float32, len(call.want))
	return call
}

// drawPush also takes a step of SGD at a rate of 1.
func (m *rowModel) drawPush(whole bool) rowCall {
	call, count := rowCall{push: true}, m.height
	if !whole {
		call.ids = m.drawIDs()
		count = len(call.ids)
	}
	for i := range count {
		id := int64(i)
		if !whole {
			id = call.ids[i]
		}
		for column, base := 0, m.IntN(9); column < m.width; column++ {
			gradient := float32((base + column) % 9)
			call.data, m.row(id)[column] = append(call.data, gradient), m.row(id)[column]-gradient
		}
	}
	return call
}

func (c rowCall) begin(store *worker.Store, width int) pending {
	switch data := matrix(c.data, width); {
	case c.ids == nil && c.push:
		return push(store, 0, data)
	case c.ids == nil:
		return pull(store, 0, data)
	case c.push:
		return began(store.PushRows(keys(0), idList(c.ids), list(data), 0))
	default:
		return began(store.PullRows(keys(0), idList(c.ids), list(data), 0))
	}
}

func (m *rowModel) play(store *worker.Store, script []rowCall) error {
	settings, err := optim.New("sgd", map[string]float64{"lr": 1})
	calls := []pending{{refusal: cmp.Or(err, store.SetOptimizer(settings, nil))}}
	if calls[0].refusal != nil {
		return calls[0].refusal
	}
	if m.hashed {
		calls[0] = began(store.InitTable(keys(0)[0], table.Spec{Dim: m.width}))
	} else {
		calls[0] = initKey(store, 0, zeros(spec(tensor.Float32, int64(m.height), int64(m.width))))
	}
	for _, call := range script {
		calls = append(calls, call.begin(store, m.width))
	}
	err = waitAll(calls...)
	for i, call := range script {
		if err == nil && !call.push && !slices.Equal(call.data, call.want) {
			err = fmt.Errorf("call %d, a pull of %d ids, read the wrong values", i, len(call.ids))
		}
	}
	return cmp.Or(err, began(store.Barrier()).wait())
}

// No call is waited for until all have begun, so updates of rows meet dense ones that are still on the compute pool.
func TestRowsAndWholeValuesMixInCallOrder(t *testing.T) {
	seedRapid(t, "30")
	rapid.Check(t, func(t *rapid.T) {
		shape := layout{rapid.IntRange(1, 3).Draw(t, "workers"), rapid.IntRange(0, 3).Draw(t, "servers"),
			rapid.SampledFrom([]string{"auto", "tcp"}).Draw(t, "transport")}
		m := rowModel{Rand: rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0)), hashed: rapid.IntRange(0, 2).Draw(t, "hashed") == 0,
			height: rapid.SampledFrom([]int{1, 50, 3000}).Draw(t, "height"), width: rapid.SampledFrom([]int{1, 7, 100}).Draw(t, "width")}
		m.values = make([]float32, m.height*m.width)
		kind, pushers := worker.DistSync, shape.workers
		if rapid.Bool().Draw(t, "async") {
			kind, pushers = worker.DistAsync, 1
		}
		scripts := make([][]rowCall, shape.workers)
		for range 8 {
			whole := !m.hashed && m.IntN(3) == 0
			for rank := range pushers {
				scripts[rank] = append(scripts[rank], m.drawPush(whole))
			}
			for rank := range pushers {
				for range m.IntN(3) {
					scripts[rank] = append(scripts[rank], m.drawPull())
				}
			}
		}
		stores := startJob(t, shape).open(func(options *worker.Options) { options.Type = kind })
		each(t, stores, func(rank int, store *worker.Store) error { return m.play(store, scripts[rank]) })
	})
}

func TestAFullTableRefusesOnePushAndGoesOn(t *testing.T) {
	for _, kind := range []string{worker.DistSync, worker.DistAsync} {
		store := startJob(t, layout{1, 1, "auto"}).open(func(options *worker.Options) { options.Type = kind })[0]
		check(t, began(store.InitTable(keys(0)[0], table.Spec{Dim: 1, MaxRows: 2})).wait())
		read := rowCall{ids: []int64{5, -1, 9}, data: make([]float32, 3)}
		tooMany := rowCall{push: true, ids: read.ids, data: []float32{1, 2, 3}}
		check(t, failsWith(cmp.Or(tooMany.begin(store, 1).wait(), read.begin(store, 1).wait()), status.Resource, "key 0", "server 0"))
		check(t, waitAll(rowCall{push: true, ids: read.ids[:2], data: []float32{4, 5}}.begin(store, 1), read.begin(store, 1)))
		if !slices.Equal(read.data, []float32{4, 5, 0}) {
			t.Errorf("%s: the table holds %v", kind, read.data)
		}
	}
}

func TestEachServersRefusalIsReported(t *testing.T) {
	store := startJob(t, layout{1, 2, "auto"}).open()[0]
	check(t, began(store.InitTable(keys(0)[0], table.Spec{Dim: 1, MaxRows: 2})).wait())
	var byServer [2][]int64
	for id := range int64(40) {
		byServer[table.Home(id, 2)] = append(byServer[table.Home(id, 2)], id)
	}
	for range 50 {
		var calls []pending
		for _, ids := range byServer {
			calls = append(calls, rowCall{push: true, ids: ids, data: make([]float32, len(ids))}.begin(store, 1),
				rowCall{ids: ids, data: make([]float32, len(ids))}.begin(store, 1))
		}
		refusals := 0
		for _, call := range calls {
			if status.CodeOf(call.wait()) == status.Resource {
				refusals++
			}
		}
		if refusals != 2 {
			t.Fatalf("%d of 2 refusals were reported", refusals)
		}
	}
}

func TestTableInfoHoldsUpNoOtherCall(t *testing.T) {
	stores := startJob(t, layout{2, 0, "auto"}).open()
	each(t, stores, func(_ int, store *worker.Store) error {
		return began(store.InitTable(keys(0)[0], table.Spec{Dim: 1})).wait()
	})
	one := func() rowCall { return rowCall{push: true, ids: []int64{3}, data: []float32{1}} }
	blocked := []pending{one().begin(stores[0], 1), rowCall{ids: []int64{3}, data: []float32{0}}.begin(stores[0], 1)}
	var info worker.TableInfo
	asked, err := stores[0].TableInfo(keys(0)[0], &info)
	check(t, err)
	check(t, waitAll(append(blocked, one().begin(stores[0], 1), one().begin(stores[1], 1))...))
	if !asked.Wait(patience) || asked.Result() != nil || info.Rows != 1 {
		t.Errorf("table_info gave %+v", info)
	}
}
