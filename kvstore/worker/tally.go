package worker

import "github.com/gradwire/gradwire/core/base/fifo"

// tally lets something wait for the work that began before it, however much begins later.
type tally struct {
	batches fifo.Queue[*batch]
}

// batch is the work that joined between two waiters.
type batch struct {
	tally     *tally
	remaining int
	then      func()
}

// join adds work, which must leave the batch that is returned.
func (t *tally) join() *batch {
	if count := t.batches.Len(); count == 0 || (*t.batches.At(count - 1)).then != nil {
		t.batches.Push(&batch{tally: t})
	}
	last := *t.batches.At(t.batches.Len() - 1)
	last.remaining++
	return last
}

// after runs then once all that has joined has left. Waiters run in order.
func (t *tally) after(then func()) {
	last := t.join()
	last.then = then
	last.leave()
}

// leave does nothing for nil.
func (b *batch) leave() {
	if b == nil {
		return
	}
	b.remaining--
	for queue := &b.tally.batches; queue.Len() > 0 && (*queue.At(0)).remaining == 0 && (*queue.At(0)).then != nil; {
		queue.Pop().then()
	}
}
