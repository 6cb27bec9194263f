package worker_test

import (
	"cmp"
	"flag"
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// action is one call of a worker's script, with what the model says that it reads.
type action struct {
	verb     string
	key      int
	priority int32
	seed     int
	want     []int
	waited   bool // at once, which only a call that needs no other worker can afford
}

// model draws scripts. Between two barriers every worker pushes a key equally often, and all else differs.
type model struct {
	workers int
	specs   []tensor.Spec
	values  [][]int // each key's seeds; nil before its init
	seeds   int
}

func (m *model) drawPhase(t *rapid.T, scripts [][]action) {
	byKey := make([][][]action, m.workers)
	for key := range m.specs {
		rounds := rapid.IntRange(0, 4).Draw(t, "rounds")
		var after []int
		for rank := range m.workers {
			var calls []action
			calls, after = m.drawKey(t, rank, key, rounds)
			byKey[rank] = append(byKey[rank], calls)
		}
		m.values[key], m.seeds = after, m.seeds+1+rounds*m.workers
	}
	for rank, queues := range byKey {
		for {
			if queues = slices.DeleteFunc(queues, func(calls []action) bool { return len(calls) == 0 }); len(queues) == 0 {
				break
			}
			next := &queues[rapid.IntRange(0, len(queues)-1).Draw(t, "next")]
			scripts[rank], *next = append(scripts[rank], (*next)[0]), (*next)[1:]
		}
		scripts[rank] = append(scripts[rank], action{verb: "barrier", waited: rapid.Bool().Draw(t, "waited")})
	}
}

func (m *model) drawKey(t *rapid.T, rank, key, rounds int) (calls []action, value []int) {
	add := func(verb string, seed int) {
		calls = append(calls, action{verb: verb, key: key, seed: seed, want: value,
			priority: rapid.Int32Range(-1, 1).Draw(t, "priority"), waited: verb == "init" && rank == 0 && len(calls) == 0})
	}
	if value = m.values[key]; value == nil {
		value = []int{m.seeds}
		add("init", m.seeds+rank)
	}
	for round := 0; ; round++ {
		for _, verb := range rapid.SliceOfN(rapid.SampledFrom([]string{"pull", "pull", "init"}), 0, 2).Draw(t, "between") {
			add(verb, 7)
		}
		if round == rounds {
			return calls, value
		}
		value = series(m.seeds+1+round*m.workers, m.workers)
		add(rapid.SampledFrom([]string{"push", "pushpull", "in place"}).Draw(t, "verb"), value[rank])
	}
}

func (a action) begin(store *worker.Store, of tensor.Spec) (call pending, out *tensor.Tensor) {
	value, other := summed(of, a.seed), zeros(of)
	switch key := keys(a.key); a.verb {
	case "init":
		return began(store.Init(key, list(value))), nil
	case "push":
		return began(store.Push(key, list(value), a.priority)), nil
	case "pull":
		return began(store.Pull(key, list(other), a.priority)), &other
	case "pushpull":
		return began(store.PushPull(key, list(value), list(other), a.priority)), &other
	case "in place":
		return began(store.PushPull(key, list(value), list(value), a.priority)), &value
	}
	return began(store.Barrier()), nil
}

func play(store *worker.Store, specs []tensor.Spec, script []action) error {
	calls, outs := make([]pending, len(script)), make([]*tensor.Tensor, len(script))
	for i, a := range script {
		if calls[i], outs[i] = a.begin(store, specs[a.key]); !a.waited {
			continue
		}
		if err := calls[i].wait(); err != nil {
			return fmt.Errorf("call %d, %+v: %w", i, a, err)
		}
		if a.verb == "barrier" && slices.ContainsFunc(calls[:i], func(call pending) bool { return !call.Completed() }) {
			return fmt.Errorf("barrier %d overtook an earlier call", i)
		}
	}
	for i, a := range script {
		err := calls[i].wait()
		if err == nil && outs[i] != nil {
			err = holds(*outs[i], a.want...)
		}
		if err != nil {
			return fmt.Errorf("call %d, %+v: %w", i, a, err)
		}
	}
	return nil
}

func drawSpec(t *rapid.T) tensor.Spec {
	shapes := [][]int64{{}, {0}, {1}, {3, 0}, {100}, {5000}, {7, 9}, {chunk + 1}, {130, 1001}}
	return spec(rapid.SampledFrom(numberTypes).Draw(t, "dtype"), rapid.SampledFrom(shapes).Draw(t, "shape")...)
}

// seedRapid makes runs repeat, unless the command line asks for others.
func seedRapid(t *testing.T, checks string) {
	given := map[string]bool{}
	flag.Visit(func(set *flag.Flag) { given[set.Name] = true })
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": checks, "rapid.nofailfile": "true"} {
		if !given[name] {
			check(t, flag.Lookup(name).Value.Set(value))
		}
	}
}

func TestRandomScriptsMatchTheModel(t *testing.T) {
	seedRapid(t, "40")
	rapid.Check(t, func(t *rapid.T) {
		shape := layout{rapid.IntRange(1, 5).Draw(t, "workers"), rapid.IntRange(0, 3).Draw(t, "servers"),
			rapid.SampledFrom([]string{"auto", "tcp"}).Draw(t, "transport")}
		m := model{workers: shape.workers, specs: rapid.SliceOfN(rapid.Custom(drawSpec), 1, 4).Draw(t, "keys")}
		m.values = make([][]int, len(m.specs))
		scripts := make([][]action, m.workers)
		for range rapid.IntRange(1, 3).Draw(t, "phases") {
			m.drawPhase(t, scripts)
		}
		deterministic := rapid.Bool().Draw(t, "deterministic")
		stores := startJob(t, shape).open(func(options *worker.Options) { options.Deterministic = deterministic })
		each(t, stores, func(rank int, store *worker.Store) error {
			return cmp.Or(play(store, m.specs, scripts[rank]), closeStore(store))
		})
	})
}
