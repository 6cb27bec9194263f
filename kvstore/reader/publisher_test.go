package reader

import (
	"bytes"
	"context"
	"log/slog"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/scheduler/control"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/relay/tracker"
	"github.com/gradwire/gradwire/kvstore/versions"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	block     = versions.BlockBytes
	jobsToken = "the tests' own token"
	// ample is for waits that only a fault should end.
	ample = time.Minute
)

var testJob = handshake.JobID{7}

func succeeds(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func failsWith(t *testing.T, err error, code status.Code, words ...string) {
	t.Helper()
	if status.CodeOf(err) != code || slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(err.Error(), word) }) {
		t.Fatalf("got %v, and wanted code %d with %q", err, code, words)
	}
}

// listen serves a gateway on loopback, as a job's process or, with a readers' token, as a reader.
func listen(t *testing.T, token string, sent *atomic.Int64) (*gateway.Gateway, string) {
	g := gateway.New(config.Config{PeerTimeout: ample, Encryption: config.EncryptBetweenHosts}, slog.New(slog.DiscardHandler))
	listener, err := transport.Listen("tcp", "127.0.0.1:0")
	succeeds(t, err)
	gate := &handshake.Gate{Token: token, Job: testJob, Timeout: ample, Readers: g.Serve}
	listener.Serve(func(err error) { t.Error(err) }, func(socket *transport.Socket) {
		socket.Conn = counted{socket.Conn, sent}
		_ = gate.Admit(socket)
	})
	t.Cleanup(func() {
		listener.Close()
		gate.Close()
		g.Close()
	})
	return g, listener.Address().String()
}

// counted counts each write before the peer can have it.
type counted struct {
	net.Conn
	sent *atomic.Int64
}

func (c counted) Write(data []byte) (int, error) {
	c.sent.Add(int64(len(data)))
	return c.Conn.Write(data)
}

// publisher stands in for a job, so that a test can decide what happens between any two requests.
type publisher struct {
	*gateway.Gateway
	t       *testing.T
	address string
	sent    atomic.Int64

	mutex   sync.Mutex
	history []*publication
	pieces  map[versions.Digest][]byte
	// oldest is the number of the oldest version that is not gone.
	oldest int64
	// The counts of requests.
	latests, plans, unpins int
	// beforeTake runs with no lock held. It is skipped for a manifest.
	beforeTake func(*gateway.Session, *reads.Take) error
}

type publication struct {
	head   versions.Head
	blocks [][]byte
	prints []versions.Fingerprint
}

func newPublisher(t *testing.T) *publisher {
	p := &publisher{t: t, pieces: map[versions.Digest][]byte{}}
	p.Gateway, p.address = listen(t, jobsToken, &p.sent)
	gateway.Handle(p.Gateway, func(*gateway.Session, *control.Locate, []byte) (gateway.Reply, error) {
		found := scheduler.Location{Group: 1, Servers: []int{0}, Contacts: map[int]scheduler.Contact{0: {}}}
		return gateway.Reply{Fields: control.Located{Location: found}}, nil
	})
	gateway.Handle(p.Gateway, func(*gateway.Session, *reads.Unpin, []byte) (gateway.Reply, error) {
		p.locked(func() { p.unpins++ })
		return gateway.Reply{}, nil
	})
	gateway.Handle(p.Gateway, p.latest)
	gateway.Handle(p.Gateway, p.plan)
	gateway.Handle(p.Gateway, p.take)
	tracker.Install(p.Gateway)
	return p
}

func (p *publisher) locked(work func()) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	work()
}

func (p *publisher) onTake(hook func(*gateway.Session, *reads.Take) error) {
	p.locked(func() { p.beforeTake = hook })
}

// publish keeps the arrays, which must not change.
func (p *publisher) publish(arrays ...versions.Array) {
	sorted, _ := versions.Sorted(arrays)
	manifest, image := versions.Lay(sorted)
	encoded, _ := manifest.Encode()
	next := &publication{head: versions.Head{Bytes: image.Bytes(), ManifestBytes: int64(len(encoded))}}
	for i := range next.head.ArrayBlocks() {
		next.blocks = append(next.blocks, image.Read(i, nil))
	}
	next.blocks = slices.AppendSeq(next.blocks, slices.Chunk(encoded, block))
	for _, data := range next.blocks {
		next.prints = append(next.prints, versions.FingerprintOf(data))
	}
	p.locked(func() {
		p.history = append(p.history, next)
		next.head.Number, next.head.ID = int64(len(p.history)), uint64(len(p.history))
	})
}

func (p *publisher) latest(_ *gateway.Session, request *reads.Latest, _ []byte) (gateway.Reply, error) {
	p.locked(func() { p.latests++ })
	found := reads.Found{Partitions: []int{2, 5, 1}}
	for began := time.Now(); ; time.Sleep(time.Millisecond) {
		p.locked(func() {
			if len(p.history) > 0 {
				found.Head = p.history[len(p.history)-1].head
			}
		})
		if found.Number > request.NewerThan || time.Since(began) > request.Wait() {
			return gateway.Reply{Fields: found}, nil
		}
	}
}

func (p *publisher) plan(_ *gateway.Session, request *reads.Plan, _ []byte) (gateway.Reply, error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.plans++
	planned := reads.Planned{Gone: int64(request.Version) < p.oldest}
	for _, held := range request.Blocks {
		planned.Recipes = append(planned.Recipes, p.recipe(p.history[:request.Version], held))
	}
	return gateway.Reply{Fields: planned}, nil
}

func (p *publisher) recipe(history []*publication, held reads.Held) reads.Recipe {
	at, newest := held.Block, history[len(history)-1]
	piece := func(data []byte) reads.Piece {
		digest := versions.DigestOf(data)
		p.pieces[digest] = data
		return reads.Piece{Digest: digest, Bytes: len(data)}
	}
	recipe := reads.Recipe{Result: newest.prints[at], Deltas: true}
	for i := len(history) - 1; history[i].prints[at] != held.Fingerprint; i-- {
		delta, small := []byte(nil), i > 0 && at < len(history[i-1].blocks)
		if small {
			delta, small = versions.Diff(nil, history[i-1].blocks[at], history[i].blocks[at], block/2)
		}
		if !small {
			return reads.Recipe{Result: recipe.Result, Pieces: []reads.Piece{piece(newest.blocks[at])}}
		}
		recipe.Pieces = slices.Insert(recipe.Pieces, 0, piece(delta))
	}
	return recipe
}

func (p *publisher) take(session *gateway.Session, request *reads.Take, _ []byte) (reply gateway.Reply, err error) {
	var hook func(*gateway.Session, *reads.Take) error
	p.locked(func() {
		if request.Pieces[0].Block < p.history[request.Version-1].head.ArrayBlocks() {
			hook = p.beforeTake
		}
	})
	if hook != nil {
		if err := hook(session, request); err != nil {
			return reply, err
		}
	}
	p.locked(func() {
		reply.Fields = reads.Taken{Gone: int64(request.Version) < p.oldest}
		for _, wanted := range request.Pieces {
			reply.Data = append(reply.Data, p.pieces[wanted.Digest])
		}
	})
	return reply, nil
}

// connect gives a reader that never suspects a server or a leader, however loaded the machine is.
func (p *publisher) connect(variables ...string) *Reader {
	token, err := handshake.ReaderToken(jobsToken)
	succeeds(p.t, err)
	arguments := config.Arguments{Rendezvous: "tcp://" + p.address, Token: token, TimeoutSeconds: ample.Seconds()}
	made, err := New(arguments, 0, func(name string) string {
		if at := slices.Index(variables, name); at >= 0 {
			return variables[at+1]
		}
		return ""
	})
	succeeds(p.t, err)
	p.t.Cleanup(made.Close)
	made.patience = ample
	made.timing = relayTiming{silence: ample, firstTrial: ample}
	succeeds(p.t, made.Connect(context.Background()))
	return made
}

// sends counts the bytes that it writes to its sockets during work.
func (p *publisher) sends(work func()) int {
	before := p.sent.Load()
	work()
	return int(p.sent.Load() - before)
}

func arrayOf(name string, data []byte) versions.Array {
	return versions.Array{Name: name, Type: "uint8", Shape: []int64{int64(len(data))}, Data: data}
}

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

// model has arrays of these sizes.
func model(seed byte, sizes ...int) (arrays []versions.Array) {
	for i, size := range sizes {
		arrays = append(arrays, arrayOf(string(rune('a'+i)), noise(seed+byte(16*i), size)))
	}
	return arrays
}

func mapData(arrays []versions.Array, change func([]byte) []byte) []versions.Array {
	arrays = slices.Clone(arrays)
	for i := range arrays {
		arrays[i].Data = change(arrays[i].Data)
	}
	return arrays
}

func cloned(arrays []versions.Array) []versions.Array { return mapData(arrays, bytes.Clone) }

func blank(arrays []versions.Array) []versions.Array {
	return mapData(arrays, func(data []byte) []byte { return make([]byte, len(data)) })
}

// stepped changes both bytes of 1% of the 16-bit elements.
func stepped(arrays []versions.Array, seed uint64) []versions.Array {
	random := rand.New(rand.NewPCG(seed, 0))
	return mapData(arrays, func(data []byte) []byte {
		data = bytes.Clone(data)
		for range len(data) / 200 {
			at := 2 * random.IntN(len(data)/2)
			data[at]++
			data[at+1]++
		}
		return data
	})
}

func alike(got, want []versions.Array) bool {
	return slices.EqualFunc(got, want, func(a, b versions.Array) bool { return bytes.Equal(a.Data, b.Data) })
}

// fetches may run on any goroutine.
func fetches(t *testing.T, r *Reader, into []versions.Array, number int64, want []versions.Array) {
	t.Helper()
	if got, err := r.Fetch(context.Background(), into, 0, ample); err != nil || got != number || !alike(into, want) {
		t.Errorf("a fetch of version %d gave %d and %v; the arrays are right: %v", number, got, err, alike(into, want))
	}
}
