package fifo

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestQueueMatchesASlice(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	var queue Queue[int]
	var model []int
	for turn := range 2000 {
		if len(model) == 0 || random.IntN(100) < 55 {
			queue.Push(turn)
			model = append(model, turn)
		} else if got := queue.Pop(); got == model[0] {
			model = model[1:]
		} else {
			t.Fatalf("popped %d, want %d", got, model[0])
		}
		items := make([]int, queue.Len())
		for i := range items {
			items[i] = *queue.At(i)
		}
		if !slices.Equal(items, model) {
			t.Fatalf("it holds %v, want %v", items, model)
		}
	}
}

func TestASteadyQueueAllocatesAndRetainsNothing(t *testing.T) {
	var queue Queue[*int]
	item := new(int)
	count := testing.AllocsPerRun(100, func() { queue.Push(item); queue.Pop() })
	if count != 0 || slices.Contains(queue.items, item) {
		t.Errorf("%v allocations, and it holds %v", count, queue.items)
	}
}
