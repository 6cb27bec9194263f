package trace

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"
	"unicode"
)

// pushPull calls every hook that a key's round trip does.
func pushPull(r *Recorder) {
	call := r.Call("store 0", described("pushpull"))
	key := call.Key(`"w"`, "pushpull")
	key.Round(3, 1).Expect(2, 1)
	key.Sent(8)
	key.Sent(8)
	update := r.Begin(Updates, `"w"`, "update").Chunk(0).From(1).Bytes(16)
	update.Enter(Encode)
	update.End(nil)
	key.Answered(16)
	call.End(nil)
}

func TestOffAllocatesNothingAndReadsNoClock(t *testing.T) {
	replace(t, &now, func() int64 { panic("the clock was read") })
	r, _ := open(t, "")
	r.Start(Identity{})
	if allocations := testing.AllocsPerRun(100, func() { pushPull(r) }); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
	r.Flush()
	r.Close()
}

func BenchmarkOff(b *testing.B) {
	b.ReportAllocs()
	for b.Loop() {
		pushPull(nil)
	}
}

func BenchmarkOn(b *testing.B) {
	r, _ := start(b, b.TempDir(), "job", 1)
	defer r.Close()
	b.ReportAllocs()
	for i := 1; b.Loop(); i++ {
		if pushPull(r); i%1000 == 0 {
			r.Flush() // so that writing is counted, and nothing is dropped
		}
	}
}

func TestPhasesDivideAKeysSpan(t *testing.T) {
	tick(t)
	folder := t.TempDir()
	r, _ := start(t, folder, "job", 1)
	pushPull(r)
	r.Close()
	var got []string
	for _, e := range slicesOf(t, filesIn(t, folder, 1)[0]) {
		got = append(got, fmt.Sprint(e.Name, " ", e.Ts, "-", e.Ts+e.Dur, " ", e.Args))
	}
	const key, update = " map[bytes:32 group:store 0 key:w round:1 step:3]", " map[bytes:16 chunk:0 key:w last_rank:1]"
	want := []string{"pushpull 20-80" + key, "queue 20-30" + key, "send 30-40" + key, "wait 40-80" + key, "update 50-70" + update, "encode 60-70" + update}
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("got  %q\nwant %q", got, want)
	}
}

func TestAFailedCallEndsItsKeysWhereTheyWere(t *testing.T) {
	tick(t)
	folder := t.TempDir()
	r, _ := start(t, folder, "job", 1)
	call := r.Call("store 0", described("unused"))
	done, stuck := call.Key("1", "push"), call.Key("2", "pull")
	done.Expect(1, 0)
	stuck.Expect(1, 1)
	done.Sent(4)
	stuck.Sent(0)
	call.End(errors.New("rank 1 was lost"))
	stuck.Answered(4) // late, and so ignored
	r.Close()
	events := slicesOf(t, filesIn(t, folder, 1)[0])
	for _, e := range events {
		if failed := e.Args["error"] == "rank 1 was lost"; failed != (e.Args["key"] == "2") {
			t.Errorf("%+v", e)
		}
	}
	if names := namesOf(events); names != "push queue pull queue send send wait" {
		t.Error(names)
	}
}

func TestOverlappingSpansNestEvenIfTheClockIsSetBack(t *testing.T) {
	random, clock, folder := rand.New(rand.NewPCG(1, 2)), int64(1000), t.TempDir()
	replace(t, &now, func() int64 { clock += random.Int64N(8) - 2; return clock })
	r, _ := start(t, folder, "job", 1)
	const count = 2000
	var running [8]*Span
	for range count {
		slot := &running[random.IntN(len(running))]
		(*slot).End(nil)
		*slot = r.Begin(Worker, strconv.Itoa(random.IntN(2)), "push")
		running[random.IntN(len(running))].Enter(Phase(random.IntN(int(phaseCount))))
	}
	for _, span := range running {
		span.End(nil)
	}
	r.Close()
	if got := strings.Count(namesOf(slicesOf(t, filesIn(t, folder, 1)[0])), "push"); got != count {
		t.Errorf("%d spans", got)
	}
}

func TestNamesStayText(t *testing.T) {
	tick(t)
	folder := t.TempDir()
	r, _ := start(t, folder, "job", 1)
	var want []string
	for _, name := range []string{`"},{"ph":"X"}`, "a}\n]\n", `\u0041\`, "\x1b[2J\u009b\x00\x7f", "größe\u202e\U000e0001😀", "\xff\xc0"} {
		r.Begin(Worker, strconv.Quote(name), "push").End(errors.New(name))
		want = append(want, name)
	}
	want[len(want)-1] = `"\xff\xc0"`
	r.Close()
	path := filesIn(t, folder, 1)[0]
	var got []string
	for _, e := range slicesOf(t, path) {
		got = append(got, e.Args["key"].(string))
	}
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("got %q", got)
	}
	if text, _ := os.ReadFile(path); strings.ContainsFunc(string(text), func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
		t.Errorf("the file is not printable: %q", text)
	}
}

func TestEndlessKeysShareTracks(t *testing.T) {
	tick(t)
	e := newEncoder(Identity{Process: 1})
	for key := range 2 * maxThreads {
		if e.take(); !e.span(&Span{track: track{Worker, strconv.Itoa(key)}, name: "push", start: now(), end: now()}) {
			t.Fatalf("key %d was dropped", key)
		}
	}
	if len(e.threads) != maxOwnThreads+1 {
		t.Errorf("%d tracks", len(e.threads))
	}
}
