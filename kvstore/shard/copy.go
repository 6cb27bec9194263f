package shard

import (
	"cmp"
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// Copy is all that one part of a replicated key has committed. Only records change it, so the primary's and each
// backup's are equal, and a Shard can be made from any of them.
type Copy struct {
	contents
	workspace *Workspace
	ledger    ledger
	// prepared is the record of a Transaction that waits for its Decision. Its Meta is nil if there is none.
	prepared Record
	deposits deposits
	fetch    table.Fetch // for the next record
}

// Record is an entry of a partition's log. If its message has data, that is the only buffer of Payload.
type Record struct {
	Meta    []byte
	Payload []*buffer.Buffer
}

// NewRecord copies the message's data, if it has any.
func NewRecord(pool *buffer.Pool, message protocol.Message) (Record, error) {
	meta, data := protocol.Marshal(message)
	if len(data) == 0 {
		return Record{Meta: meta}, nil
	}
	copied, err := pool.Copy(data)
	return Record{meta, []*buffer.Buffer{copied}}, err
}

// Message points into the record.
func (r Record) Message() (protocol.Message, error) {
	if len(r.Payload) == 0 {
		return protocol.Unmarshal(r.Meta, nil)
	}
	return protocol.Unmarshal(r.Meta, r.Payload[0].Data)
}

func (r Record) retain() Record {
	for _, held := range r.Payload {
		held.Retain()
	}
	return Record{slices.Clone(r.Meta), slices.Clone(r.Payload)}
}

// Release drops the record's buffers, and empties it.
func (r *Record) Release() {
	for _, held := range r.Payload {
		held.Release()
	}
	*r = Record{}
}

// NewCopy makes an empty copy of the part at index in the layout.
func NewCopy(workspace *Workspace, layout *protocol.Layout, index int) *Copy {
	return &Copy{contents: newContents(workspace, layout, index), workspace: workspace}
}

// Apply takes a committed record, with its message. The record is lent, and its buffers may be written.
// A refusal is for the members to hear. After an error the copy is undefined.
func (c *Copy) Apply(record Record, message protocol.Message) (refusal, err error) {
	switch message := message.(type) {
	case *protocol.Fill:
		c.ledger.Filled++
		c.ledger.Loading = message.Loading
		if c.dense != nil {
			err = c.dense.Fill(message.Data)
		}
	case *protocol.Update:
		refusal, err = message.Refusal, c.update(message, record.Payload)
	case *protocol.Transaction:
		if message.ID != (protocol.TransactionID{}) {
			c.prepared = record.retain()
			return nil, nil
		}
		refusal, err = c.transact(message, record.Payload)
	case *protocol.Decision:
		refusal, err = c.decide([]protocol.Decision{*message})
	case *protocol.Failed:
		c.ledger.fail(*message)
	case *protocol.Write:
		refusal, err = c.write(message)
	case *protocol.Choice:
		c.ledger.Choice = *message
	case *protocol.Deposit:
		c.deposits.add(message, record.retain())
	case *protocol.Resolution:
		_, err = c.decide(message.Decisions)
		c.deposits.drop(func(id protocol.DepositID) bool { return !slices.Contains(message.Deposits, id) })
	default:
		err = wire.Malformed("a record of key %s is of type %T", c.layout.Name, message)
	}
	c.deposits.drop(func(id protocol.DepositID) bool { return id.Round.Before(c.ledger.Next) })
	return refusal, cmp.Or(err, c.checkDisk())
}

func (c *Copy) beginSpan(name string, of protocol.Origin) *trace.Span {
	return c.workspace.Trace.Begin(trace.Updates, c.layout.Name, name).Round(of.Round.Step, of.Round.Turn)
}

func (c *Copy) rules(change *protocol.Change) (rule, storage.Rule, error) {
	given, err := c.workspace.decode(&change.Rule, c.layout)
	return given, storage.Rule{Optimizer: given.optimizer, Adds: change.Origin.Async, Contributors: change.Contributors}, err
}

func (c *Copy) update(u *protocol.Update, payload []*buffer.Buffer) error {
	c.ledger.advance(&u.Change, u.Index+1, c.part.Chunks, u.Refusal)
	given, how, err := c.rules(&u.Change)
	if err != nil || u.Refusal != nil {
		return err
	}
	c.precede(u.Index, u.Origin)
	return c.updateChunk(u.Index, payload[0].Retain(), &given, how, c.beginSpan("update", u.Origin))
}

func (c *Copy) transact(t *protocol.Transaction, payload []*buffer.Buffer) (refusal, err error) {
	refusal = t.Refusal
	given, how, err := c.rules(&t.Change)
	switch {
	case err != nil || refusal != nil:
	case t.ByRows:
		sum := &c.workspace.rowSum
		if err = sum.Decode(c.layout.Form, payload); err != nil {
			break
		}
		err = c.updateRows(sum, how, c.beginSpan("update rows", t.Origin))
		if storage.Refused(err) { // Every copy finds that alike, unlike a lack of memory.
			refusal, err = refusalOf(t.Server, c.layout, t.Origin.Async, err), nil
		}
	default:
		for chunk := 0; chunk < len(payload) && err == nil; chunk++ {
			c.precede(chunk, t.Origin)
			err = c.updateChunk(chunk, payload[chunk].Retain(), &given, how, c.beginSpan("update", t.Origin))
		}
	}
	c.ledger.advance(&t.Change, c.part.Chunks, c.part.Chunks, refusal)
	return refusal, err
}

// decide ends the prepared transaction, if there is one. Without a decision it leaves no trace, and is pushed again.
func (c *Copy) decide(decisions []protocol.Decision) (refusal, err error) {
	if c.prepared.Meta == nil {
		return nil, nil
	}
	defer c.prepared.Release()
	message, err := c.prepared.Message()
	if err != nil {
		return nil, err
	}
	t := message.(*protocol.Transaction)
	at := slices.IndexFunc(decisions, func(decision protocol.Decision) bool { return decision.ID == t.ID })
	if at < 0 {
		return nil, nil
	}
	c.ledger.Decided = decisions[at]
	if decisions[at].Apply {
		// An update writes over its gradients, which a snapshot may have borrowed.
		for i := range c.prepared.Payload {
			if err := c.workspace.Pool.Unshare(&c.prepared.Payload[i]); err != nil {
				return nil, err
			}
		}
		return c.transact(t, c.prepared.Payload)
	}
	if decisions[at].Refusal != nil && c.table != nil {
		c.table.Skip()
	}
	if c.index == coordinator {
		refusal = decisions[at].Refusal
	}
	c.ledger.advance(&t.Change, c.part.Chunks, c.part.Chunks, refusal)
	return refusal, nil
}

func (c *Copy) write(w *protocol.Write) (refusal, err error) {
	err = c.serve(w.Request, &c.ledger.Loading, func(reply protocol.Message, memory *buffer.Buffer) {
		if done, is := reply.(*protocol.Done); is {
			refusal = done.Refusal
		}
		memory.Release()
	})
	if refusal != nil && !storage.Refused(refusal) {
		return nil, refusal
	}
	c.ledger.wrote(w, refusal)
	return refusal, err
}

// Snapshot returns the copy as it is now, for a learner. The caller gets a reference to each of the head's buffers.
func (c *Copy) Snapshot() (head Record, body storage.Snapshot) {
	fields := protocol.Append(nil, &protocol.Create{Layout: c.layout})
	fields = protocol.Append(fields, &c.ledger.Ledger)
	for _, held := range append([]Record{c.prepared}, c.deposits.records()...) {
		fields = fields.Bytes(held.Meta).Int(len(held.Payload))
		head.Payload = append(head.Payload, held.retain().Payload...)
	}
	head.Meta = fields
	return head, c.storage.Snapshot()
}

// RestoreCopy undoes Snapshot, for a part in the given partition. The head is lent, and the body goes to the restorer.
func RestoreCopy(workspace *Workspace, partition int, head Record) (*Copy, storage.Restorer, error) {
	reader := wire.Read(head.Meta)
	create, createErr := protocol.Read[*protocol.Create](&reader)
	saved, ledgerErr := protocol.Read[*protocol.Ledger](&reader)
	if err := cmp.Or(createErr, ledgerErr); err != nil {
		return nil, nil, err
	}
	c := NewCopy(workspace, create.Layout, create.Layout.PartIn(partition))
	c.ledger.Ledger = *saved
	next := func() Record {
		held := Record{Meta: reader.Bytes(), Payload: head.Payload[:reader.Int(len(head.Payload))]}
		head.Payload = head.Payload[len(held.Payload):]
		return held
	}
	if prepared := next(); len(prepared.Meta) > 0 {
		c.prepared = prepared.retain()
	}
	for len(reader.Rest()) > 0 {
		deposit := next()
		message, err := deposit.Message()
		if err == nil {
			_, err = c.Apply(deposit, message)
		}
		if err != nil {
			c.Free()
			return nil, nil, err
		}
	}
	return c, c.storage.Restore(), nil
}

// Free gives back all memory.
func (c *Copy) Free() {
	c.prepared.Release()
	c.deposits.drop(func(protocol.DepositID) bool { return true })
	c.storage.Free()
}
