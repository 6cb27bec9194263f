package shard_test

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/shard"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// A transcript in testdata is a series of commands, each followed by the effects that it must have:
//
//	key members=2 chunks=1,2 elastic   makes a key whose parts have so many chunks, of one float32 each
//	push M P STEP.TURN VALUE...        member M sends part P its next chunks
//	rows M P STEP.TURN ID=VALUE...     or a whole push of rows
//	pull M P STEP.TURN [ID...]
//	deliver                            carries the messages between parts, until there are none
//
// The rest are in (*world).run, and in replicated_test.go. Answers are drawn at once, unless the member is stalled.

var update = flag.Bool("update", false, "rewrite the transcripts with the present effects")

type world struct {
	t       *testing.T
	pool    buffer.Pool
	group   *shard.Group
	layout  *protocol.Layout
	parts   []*shard.Shard
	rule    protocol.Rule
	sent    map[[2]int]int // chunks, by member and part
	stalled map[int]bool
	between []shard.Send
	offers  []*shard.Offer
	ticket  uint64
	out     strings.Builder
	replicas
}

func number(text string) int {
	value, _ := strconv.Atoi(text)
	return value
}

func roundOf(text string) protocol.Round {
	step, turn, _ := strings.Cut(text, ".")
	return protocol.Round{Step: uint32(number(step)), Turn: uint64(number(turn))}
}

func floats(text string) []byte { return tensor.BytesOf([]float32{float32(number(text))}) }

func (w *world) makeKey(words []string) {
	options := map[string]string{"staleness": "-1"}
	for _, word := range words {
		name, value, _ := strings.Cut(word, "=")
		options[name] = cmp.Or(value, "yes")
	}
	spec := protocol.GroupSpec{Members: make([]int, number(options["members"])), Staleness: number(options["staleness"]),
		Elastic: options["elastic"] != "", Async: options["async"] != "", Deterministic: options["deterministic"] != ""}
	for member := range spec.Members {
		spec.Members[member] = member
	}
	w.group = shard.NewGroup(spec, &w.pool)
	w.group.Server, w.group.Programmed = "the server", options["programmed"] != ""
	w.layout = &protocol.Layout{Name: "w"}
	chunks := 0
	for count := range strings.SplitSeq(options["chunks"], ",") {
		w.layout.Parts = append(w.layout.Parts, placement.Part{Partition: len(w.layout.Parts), First: chunks, Chunks: number(count)})
		chunks += number(count)
	}
	w.layout.Spec = tensor.Spec{DType: tensor.Float32, Shape: []int64{int64(chunks), 1}}
	w.layout.Grid = placement.Grid{Elements: chunks, ChunkElements: 1, Chunks: chunks}
	if budget, isTable := options["max_rows"]; isTable {
		w.layout.Form = protocol.TableForm(table.Spec{Dim: 1, MaxRows: int64(number(budget))})
	}
	for index, part := range w.layout.Parts {
		if options["replicated"] != "" {
			w.parts = append(w.parts, w.lead(index))
		} else {
			w.parts = append(w.parts, shard.New(w.group, w.layout, index))
		}
		for chunk := range part.Chunks {
			w.step(index, 0, &protocol.Fill{Index: chunk})
		}
		if w.copies != nil {
			w.commit(index)
		}
	}
}

func (w *world) step(part, member int, body any) (answered bool) {
	var effects shard.Effects
	if err := w.parts[part].Step(shard.Event{Member: member, Ticket: w.ticket, Now: 1, Body: body}, &effects); err != nil {
		fmt.Fprintf(&w.out, "  error: %v\n", err)
	}
	if effects.Memory != nil {
		fmt.Fprintf(&w.out, "  part %d answers member %d: %v\n", part, member, tensor.View[float32](effects.Answer.Data))
		effects.Memory.Release()
	}
	for _, send := range effects.Sends {
		to := "member"
		if send.ToPart {
			to = "part"
			w.between = append(w.between, send)
		}
		name := strings.TrimPrefix(fmt.Sprintf("%T", send.Message), "*protocol.")
		fields := strings.Replace(fmt.Sprintf("%+v", send.Message)[1:], " Committed:{Step:0 Turn:0}", "", 1)
		fmt.Fprintf(&w.out, "  part %d tells %s %d: %s%s\n", part, to, send.To, name, fields)
		send.Memory.Release()
	}
	for _, offer := range effects.Offers {
		fmt.Fprintf(&w.out, "  part %d offers element %d: gradient %v, weights %v\n",
			part, offer.Offset, tensor.View[float32](offer.Gradient.Data), tensor.View[float32](offer.Weights.Data))
		w.offers = append(w.offers, offer)
	}
	for _, record := range effects.Records {
		w.propose(part, record)
	}
	if effects.Failure != nil {
		fmt.Fprintf(&w.out, "  part %d fails: %v\n", part, effects.Failure)
	}
	for _, readable := range effects.Readable {
		for !w.stalled[readable.Member] && w.step(part, readable.Member, shard.Writable{}) {
		}
	}
	return effects.Memory != nil
}

func (w *world) stepAll(member int, body any) {
	for part := range w.parts {
		w.step(part, member, body)
	}
}

func (w *world) transfer(verb string, member, part int, round protocol.Round, items []string) {
	var ids []int64
	var values []byte
	for _, item := range items {
		id, value, _ := strings.Cut(item, "=")
		ids = append(ids, int64(number(id)))
		values = append(values, floats(value)...)
	}
	switch of := w.layout.Parts[part]; {
	case verb == "push":
		for _, value := range items {
			chunk := of.First + w.sent[[2]int{member, part}]%of.Chunks
			w.sent[[2]int{member, part}]++
			w.step(part, member, &protocol.Push{Round: round, Chunk: chunk, Rule: w.rule, Data: floats(value)})
		}
	case verb == "rows":
		w.step(part, member, protocol.Clone(&protocol.PushRows{Round: round, Count: len(ids), Rule: w.rule, Last: true, Data: append(tensor.BytesOf(ids), values...)}))
	case verb == "forfeit":
		w.step(part, member, &protocol.Forfeit{Round: round, Cause: errors.New("wrong shape")})
	case ids != nil:
		w.step(part, member, &protocol.PullRows{Pull: protocol.Pull{Round: round}, Last: true, Data: tensor.BytesOf(ids)})
	default:
		w.step(part, member, &protocol.Pull{Round: round})
	}
}

func (w *world) run(verb string, words []string) {
	first := number(append(words, "")[0])
	switch verb {
	case "key":
		w.makeKey(words)
	case "push", "rows", "pull", "forfeit":
		w.transfer(verb, first, number(words[1]), roundOf(words[2]), words[3:])
	case "sgd": // later pushes subtract the mean gradient, times a rate
		settings, err := optim.New("sgd", map[string]float64{"lr": float64(first), "average": 1})
		if err != nil {
			w.t.Fatal(err)
		}
		w.rule = protocol.Rule{Optimizer: settings.Encoded(), Changes: 1}
	case "plain":
		w.rule = protocol.Rule{}
	case "end": // M STEP
		w.group.Membership.End(first, uint32(number(words[1])))
		w.stepAll(first, shard.Changed{})
	case "leave":
		if w.group.Elastic {
			w.group.Membership.Drop(first)
		} else {
			w.group.Departures[first] = errors.New("it has left")
		}
		w.stepAll(first, shard.Departed{})
	case "stall":
		w.stalled[first] = true
	case "read": // M P: one piece of a stalled member's answer
		w.step(number(words[1]), first, shard.Writable{})
	case "deliver":
		for ; len(w.between) > 0; w.between = w.between[1:] {
			w.step(w.between[0].To, 0, w.between[0].Message)
		}
	case "discard": // P
		w.step(first, 0, new(protocol.Discard))
	case "export": // CHUNK
		w.step(w.layout.PartOfChunk(first), 0, &protocol.Export{Chunk: first, Bytes: 4})
	case "updated": // OFFER VALUE
		offer := w.offers[first]
		copy(offer.Gradient.Data, floats(words[1]))
		w.step(w.layout.PartOfChunk(offer.Offset), 0, shard.Updated{Offer: offer})
	default:
		w.runReplicated(verb, words)
	}
}

func replay(t *testing.T, transcript string) string {
	w := &world{t: t, ticket: 1, sent: map[[2]int]int{}, stalled: map[int]bool{}}
	defer w.pool.Close()
	for line := range strings.Lines(transcript) {
		if strings.HasPrefix(line, "  ") {
			continue
		}
		w.out.WriteString(line)
		if words := strings.Fields(line); len(words) > 0 && words[0] != "#" {
			w.run(words[0], words[1:])
		}
	}
	for _, part := range w.parts {
		part.Free()
	}
	for part := range w.copies {
		w.freeCopy(part)
	}
	w.pool.Trim()
	w.pool.Trim()
	if w.pool.MappedBytes() > 0 {
		t.Error("a buffer was never released")
	}
	return w.out.String()
}

func TestTranscripts(t *testing.T) {
	// A layout that is read from a snapshot has its grid made again.
	defer func(elements int) { placement.MinChunkElements = elements }(placement.MinChunkElements)
	placement.MinChunkElements = 1
	paths, _ := filepath.Glob("testdata/*.txt")
	if len(paths) == 0 {
		t.Fatal("there are no transcripts")
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			want, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			got := replay(t, string(want))
			if *update {
				err = os.WriteFile(path, []byte(got), 0o600)
			} else if got != string(want) {
				err = fmt.Errorf("the effects differ; they were:\n%s", got)
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
}
