package storage

import (
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// View is a Snapshot for a checkpoint, which is read by position. Copies of a part that took it at the same record give
// the same bytes, so a backup can go on where its primary stopped. It holds at most one copy of what has changed, until that has been read.
type View interface {
	// Describe says what the part was, and how much of it had changed.
	Describe() *protocol.Held
	// Fetch reports whether Read would not wait for the disk. If not, it is called again when a transfer has ended.
	Fetch(request *protocol.ReadSnapshot) bool
	// Read fills a slice for each of the request's columns.
	Read(request *protocol.ReadSnapshot, columns [][]byte) error
	close()
}

// heldView is a part's one View. A new one replaces it, so a save that was abandoned costs nothing after the next.
type heldView struct {
	mark uint64
	view View
}

// View implements Part.
func (h *heldView) View(mark uint64) View {
	if h.mark != mark {
		return nil
	}
	return h.view
}

func (h *heldView) hold(mark uint64, view View) {
	h.release(h.mark)
	*h = heldView{mark, view}
}

func (h *heldView) release(mark uint64) {
	if view := h.View(mark); view != nil {
		view.close()
		*h = heldView{}
	}
}

type tableView struct {
	rows  *table.View
	state *protocol.State
}

func (t *Table) holdView(request *protocol.HoldSnapshot) {
	t.hold(request.Mark, &tableView{t.rows.View(t.pool, request.Mark, request.Since), t.describe()})
}

func (v *tableView) Describe() *protocol.Held {
	held := &protocol.Held{State: *v.state}
	held.Changes, held.HasDelta = v.rows.Changes()
	return held
}

func (v *tableView) Fetch(request *protocol.ReadSnapshot) bool {
	return v.rows.Fetch(request.List, request.Delta, request.First, request.Count)
}

func (v *tableView) Read(request *protocol.ReadSnapshot, columns [][]byte) error {
	return v.rows.Read(request.List, request.Delta, request.First, request.Count, columns)
}

func (v *tableView) close() { v.rows.Close() }
