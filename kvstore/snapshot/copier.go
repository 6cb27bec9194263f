package snapshot

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// These bound a save's memory, and how long one read holds up a server's loop. Only tests change them.
var (
	// ReadBytes is about the most that one group of reads moves.
	ReadBytes = 2 << 20
	// DirectBytes is the least that is worth a server's opening the files. Smaller reads go through the worker.
	DirectBytes = 64 << 10
	// BeforeLanding lets a test act in the middle of a save.
	BeforeLanding = func() {}
)

const (
	readEntries     = 16 << 10
	groupReads      = 256
	groupsPerServer = 3
	// streamedBytes is how much may be on its way to the worker, give or take a group.
	streamedBytes = 16 << 20
)

// copier has all servers write their parts at once. Each part has one read in flight at most, so a read that a failover
// repeats never asks for what a later one has freed.
type copier struct {
	*Saver
	servers  []*source
	turn     int // of the server that is asked next
	flying   fifo.Queue[*group]
	streamed int
	spare    [][]byte
	finished []Call // releases that have yet to be sent
}

// source is the parts that one server had when the copying began.
type source struct {
	waiting []*part // the last is next, so that few are half written at a time
	groups  int
	// indirect is set once the server has been unable to write to the folder.
	indirect bool
}

// group is reads from one server that were sent together.
type group struct {
	from  *source
	reads []read
	pages []byte // the memory of those that go through the worker
	wait  func() error
}

// read is one ReadSnapshot, with where its columns go, and its answer.
type read struct {
	part    *part
	request protocol.ReadSnapshot
	extents []checkpoint.Extent
	bytes   int
	data    []byte
	answer  protocol.SnapshotRead
}

func newCopier(s *Saver) *copier {
	c, byNode := &copier{Saver: s}, map[int]*source{}
	for i := range slices.Backward(s.parts) {
		p := &s.parts[i]
		node := s.Servers.NodeOf(s.Keys[p.key], p.index)
		if byNode[node] == nil {
			byNode[node] = new(source)
			c.servers = append(c.servers, byNode[node])
		}
		c.advance(byNode[node], p, 0)
	}
	return c
}

// advance counts entries as written, and queues the part again if it has more.
func (c *copier) advance(from *source, p *part, entries int) {
	for p.next += entries; p.list < table.Lists && int64(p.next) == p.entries[p.list]; p.list++ {
		p.next = 0
	}
	if p.list < table.Lists {
		from.waiting = append(from.waiting, p)
	} else {
		c.finished = append(c.finished, Call{c.Keys[p.key], Request{p.index, &protocol.ReleaseSnapshot{Mark: c.Draft.Mark()}}})
	}
}

func (c *copier) run() error {
	for {
		if err := c.release(); err != nil {
			return err
		}
		if err := c.launch(); err != nil || c.flying.Len() == 0 {
			return err
		}
		BeforeLanding()
		if err := c.land(c.flying.Pop()); err != nil {
			return err
		}
	}
}

func (c *copier) release() error {
	for calls := range slices.Chunk(c.finished, partsAtOnce) {
		wait, err := c.Servers.Start(calls, nil)
		if err == nil && len(calls) == partsAtOnce {
			err = wait()
		}
		if err == nil {
			err = c.Draft.Interrupted()
		}
		if err != nil {
			return err
		}
	}
	c.finished = nil
	return c.Draft.Interrupted()
}

// launch goes round the servers until none may be asked for more.
func (c *copier) launch() error {
	for idle := 0; idle < len(c.servers) && c.streamed < streamedBytes; c.turn = (c.turn + 1) % len(c.servers) {
		from := c.servers[c.turn]
		if len(from.waiting) == 0 || from.groups == groupsPerServer {
			idle++
			continue
		}
		idle = 0
		if err := c.send(c.gather(from)); err != nil {
			return err
		}
	}
	return nil
}

func (c *copier) gather(from *source) *group {
	g, streamed := &group{from: from}, 0
	for bytes := 0; len(from.waiting) > 0 && len(g.reads) < groupReads && bytes < ReadBytes/2; {
		last := len(from.waiting) - 1
		next := c.nextRead(from.waiting[last])
		from.waiting = from.waiting[:last]
		if bytes += next.bytes; next.bytes >= DirectBytes && !from.indirect {
			c.direct(&next)
		} else {
			streamed += next.bytes
		}
		g.reads = append(g.reads, next)
	}
	if last := len(c.spare) - 1; last >= 0 && streamed > 0 {
		g.pages, c.spare = c.spare[last], c.spare[:last]
	}
	g.pages = slices.Grow(g.pages[:0], streamed)[:streamed]
	rest := g.pages
	for i := range g.reads {
		if r := &g.reads[i]; r.request.Folder == "" {
			r.data, rest = rest[:0:r.bytes], rest[r.bytes:]
		}
	}
	return g
}

func (c *copier) direct(r *read) {
	r.request.Folder, r.request.Machine = c.Draft.Folder(), checkpoint.Machine()
	for i, extent := range r.extents {
		column := &r.request.Columns[i]
		column.File, column.Identity = extent.File()
		column.Offset = extent.Offset
	}
}

func (c *copier) send(g *group) (err error) {
	calls := make([]Call, len(g.reads))
	for i := range g.reads {
		p := g.reads[i].part
		calls[i] = Call{c.Keys[p.key], Request{p.index, &g.reads[i].request}}
	}
	g.wait, err = c.Servers.Start(calls, func(i int, reply protocol.Message) error { return g.reads[i].take(reply) })
	g.from.groups++
	c.streamed += len(g.pages)
	c.flying.Push(g)
	return err
}

func (r *read) take(reply protocol.Message) error {
	switch reply := reply.(type) {
	case *protocol.Page:
		if len(reply.Data) <= cap(r.data)-len(r.data) {
			r.data = append(r.data, reply.Data...)
			return nil
		}
	case *protocol.SnapshotRead:
		r.answer = protocol.SnapshotRead{Lost: reply.Lost, Failure: reply.Failure, Sums: slices.Clone(reply.Sums)}
		if reply.Lost || reply.Failure != nil || len(r.data) == cap(r.data) {
			return nil
		}
	}
	return wire.Malformed("a read of a snapshot got a reply of type %T, or of the wrong size", reply)
}

func (c *copier) land(g *group) error {
	if err := g.wait(); err != nil {
		return err
	}
	for i := range slices.Backward(g.reads) {
		r := &g.reads[i]
		written, err := r.finish()
		if err != nil {
			return err
		}
		g.from.indirect = g.from.indirect || written == 0
		c.advance(g.from, r.part, written)
	}
	g.from.groups--
	if len(g.pages) > 0 {
		c.streamed -= len(g.pages)
		c.spare = append(c.spare, g.pages)
	}
	return nil
}

// finish returns how many entries are now in the files: none if the server could not write them.
func (r *read) finish() (entries int, err error) {
	switch direct := r.request.Folder != ""; {
	case r.answer.Lost:
		return 0, ErrLost
	case r.answer.Failure != nil:
		return 0, r.answer.Failure
	case direct && len(r.answer.Sums) != len(r.extents):
		return 0, nil
	case direct:
		for i, extent := range r.extents {
			extent.Written(r.request.Columns[i].Bytes, r.answer.Sums[i])
		}
	default:
		for i := 0; err == nil && i < len(r.extents); i++ {
			bytes := r.request.Columns[i].Bytes
			err = r.extents[i].Write(r.data[:bytes])
			r.data = r.data[bytes:]
		}
	}
	return r.request.Count, err
}
