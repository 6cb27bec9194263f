package shard_test

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/shard"
)

// The transcript of a key that is made with "replicated" has these commands too:
//
//	commit P...                     applies each part's records, until it proposes no more
//	epoch M...                      loses all that is not committed, and goes on from a learner's copies. The members M resume
//	serve                           drops the other members of an elastic group, once the parts are resolved
//	taken M P                       member M has its answer
//	deposit M P STEP.TURN VALUE...  a whole push, from a member that is closing
//	set M P TICKET ID=VALUE         a request that writes a row

// replicas are the parts' copies, and the records that each has yet to commit.
type replicas struct {
	copies   []*shard.Copy
	proposed [][]shard.Record
}

func (w *world) must(err error) {
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) lead(index int) *shard.Shard {
	w.group.Epoch = 1
	w.copies = append(w.copies, shard.NewCopy(w.group.Workspace, w.layout, index))
	w.proposed = append(w.proposed, nil)
	return shard.Lead(w.group, w.copies[index])
}

func (w *world) propose(part int, record shard.Record) {
	w.proposed[part] = append(w.proposed[part], record)
	message, err := record.Message()
	w.must(err)
	about := ""
	switch message := message.(type) {
	case *protocol.Fill:
		return
	case *protocol.Update:
		about = fmt.Sprintf(" of round %v, chunk %d", message.Origin.Round, message.Index)
	case *protocol.Transaction:
		about = fmt.Sprintf(" of round %v, to prepare: %v", message.Origin.Round, message.ID != protocol.TransactionID{})
	case *protocol.Decision:
		about = fmt.Sprintf(" to apply: %v", message.Apply)
	}
	fmt.Fprintf(&w.out, "  part %d proposes %s%s\n", part, strings.TrimPrefix(fmt.Sprintf("%T", message), "*protocol."), about)
}

func (w *world) commit(part int) {
	for len(w.proposed[part]) > 0 {
		record := w.proposed[part][0]
		w.proposed[part] = w.proposed[part][1:]
		message, _ := record.Message()
		refusal, err := w.copies[part].Apply(record, message)
		w.must(err)
		record.Release()
		w.step(part, 0, shard.Applied{Refusal: refusal})
	}
}

func (w *world) freeCopy(part int) {
	w.copies[part].Free()
	for i := range w.proposed[part] {
		w.proposed[part][i].Release()
	}
	w.proposed[part] = nil
}

// learn replaces a part's copy with one that is made from its snapshot.
func (w *world) learn(part int) {
	head, body := w.copies[part].Snapshot()
	defer head.Release()
	defer body.Close()
	learner, restorer, err := shard.RestoreCopy(w.group.Workspace, part, head)
	w.must(err)
	for {
		meta, data, err := body.Next()
		w.must(err)
		if meta == nil {
			break
		}
		var bytes []byte
		if data != nil {
			bytes = data.Data
		}
		w.must(restorer.Add(meta, bytes))
		data.Release()
	}
	w.must(restorer.Finish())
	w.freeCopy(part)
	w.copies[part] = learner
}

func (w *world) beginEpoch(resumed []string) {
	earlier := w.group
	w.group = shard.NewGroup(earlier.GroupSpec, &w.pool)
	w.group.Server, w.group.Epoch, w.group.Resumed = earlier.Server, earlier.Epoch+1, map[protocol.Session]bool{}
	for _, member := range resumed {
		w.group.Resumed[protocol.Session{Member: number(member)}] = true
	}
	w.between = nil
	clear(w.sent)
	for part := range w.parts {
		w.parts[part].Free()
		w.learn(part)
		w.parts[part] = shard.Lead(w.group, w.copies[part])
	}
	w.stepAll(0, shard.Recover{})
}

func (w *world) runReplicated(verb string, words []string) {
	switch verb {
	case "commit":
		for _, part := range words {
			w.commit(number(part))
		}
	case "epoch":
		w.beginEpoch(words)
	case "serve":
		for member := range w.group.Members {
			if w.group.Elastic && !w.group.Resumed[protocol.Session{Member: member}] {
				w.group.Membership.Drop(member)
			}
		}
		w.stepAll(0, shard.Recovered{})
	case "taken":
		w.step(number(words[1]), number(words[0]), new(protocol.Taken))
	case "deposit":
		member, part, round := number(words[0]), number(words[1]), roundOf(words[2])
		for i, value := range words[3:] {
			w.step(part, member, &protocol.Deposit{
				ID: protocol.DepositID{Session: protocol.Session{Member: member}, Round: round}, Last: i+1 == w.layout.Parts[part].Chunks,
				Message: &protocol.Push{Round: round, Chunk: w.layout.Parts[part].First + i, Rule: w.rule, Data: floats(value)},
			})
		}
	case "set":
		id, value, _ := strings.Cut(words[3], "=")
		w.ticket = uint64(number(words[2]))
		w.step(number(words[1]), number(words[0]), &protocol.SetRows{Data: slices.Concat(tensor.BytesOf([]int64{int64(number(id))}), floats(value))})
	default:
		w.t.Fatalf("unknown command %q", verb)
	}
}
