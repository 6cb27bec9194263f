package wire

// MaxBacklogBytes bounds a Backlog. Windows keep data far below it, so it takes millions of unmatched calls to reach.
const MaxBacklogBytes = 2 << 30

// bookkeepingBytes is about what a queue spends on a frame beside its contents.
const bookkeepingBytes = 256

// Backlog counts the memory of one peer's frames that cannot be acted on, or sent, yet.
type Backlog struct{ Bytes int }

// Waiting is a Held that counts in a Backlog until it is dropped.
type Waiting struct {
	Held
	backlog *Backlog
	bytes   int
}

// Hold copies frame. The caller must Drop the result, or forget the backlog.
func (b *Backlog) Hold(frame *Frame) Waiting {
	bytes := bookkeepingBytes + len(frame.Meta) + len(frame.Payload)
	b.Bytes += bytes
	return Waiting{Hold(frame), b, bytes}
}

// Drop frees the copy. Dropping a zero Waiting does nothing.
func (w *Waiting) Drop() {
	if w.backlog != nil {
		w.backlog.Bytes -= w.bytes
	}
	w.Held.Drop()
	*w = Waiting{}
}
