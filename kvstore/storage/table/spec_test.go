package table

import (
	"encoding/json"
	"math"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/wire"
)

var everyOption = Spec{
	Dim: 16, Height: 100, Mean: -0.5, Scale: 0.25, Seed: math.MaxUint64, Initializer: Normal,
	Evict: true, MaxRows: 10, MaxBytes: math.MaxInt64, MaxAge: 5, AdmitAfter: 2,
}

func wantError(t *testing.T, err error, code status.Code, words ...string) {
	t.Helper()
	if status.CodeOf(err) != code {
		t.Fatalf("got %v, want code %v and %q", err, code, words)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("%q lacks %q", err, word)
		}
	}
}

func TestCheckNamesTheBadOption(t *testing.T) {
	for words, spec := range map[string]Spec{
		"dim must be from 1 to 16384, not 0": {},
		"not 16385":                          {Dim: MaxWidth + 1},
		"height cannot be negative":          {Dim: 1, Height: -1},
		"max_rows cannot be negative":        {Dim: 1, MaxRows: -1},
		"max_bytes cannot be negative":       {Dim: 1, MaxBytes: -1},
		"max_age cannot be negative":         {Dim: 1, MaxAge: -1},
		"admit_after cannot be negative":     {Dim: 1, AdmitAfter: -1},
		"unknown initializer":                {Dim: 1, Initializer: 3},
		"mean must be finite, not NaN":       {Dim: 1, Mean: math.NaN()},
		"mean must be finite, not -Inf":      {Dim: 1, Mean: math.Inf(-1)},
		"not negative, not NaN":              {Dim: 1, Scale: math.NaN()},
		"not negative, not -1":               {Dim: 1, Scale: -1},
		"too large for float32":              {Dim: 1, Scale: 1e38},
		"evict needs a budget":               {Dim: 1, Evict: true, MaxAge: 1},
		"a row takes 288 bytes":              {Dim: 64, MaxBytes: 287},
		"admit_after sets some aside":        {Dim: 64, MaxBytes: 288, AdmitAfter: 2},
	} {
		wantError(t, spec.Check(), status.Argument, words)
	}
	for _, spec := range []Spec{{Dim: MaxWidth}, {Dim: 64, MaxBytes: 288}, {Dim: 1, MaxRows: math.MaxInt64, AdmitAfter: 2}, everyOption} {
		wantError(t, spec.Check(), status.OK)
	}
}

func TestStringShowsWhatIsNotDefault(t *testing.T) {
	for want, spec := range map[string]Spec{
		"a table of dim 4": {Dim: 4, Scale: 1},
		"a table of dim 16 (initializer=normal, seed=3)":               {Dim: 16, Scale: 1, Initializer: Normal, Seed: 3},
		"a table of dim 1 (mean=0.5, scale=0, max_rows=9, evict=true)": {Dim: 1, Mean: 0.5, MaxRows: 9, Evict: true},
	} {
		if spec.String() != want {
			t.Errorf("got %q, want %q", spec, want)
		}
	}
}

func TestJSONHasTheHeadersNames(t *testing.T) {
	const want = `{"dim":16,"height":100,"mean":-0.5,"scale":0.25,"seed":18446744073709551615,"initializer":"normal",` +
		`"evict":true,"max_rows":10,"max_bytes":9223372036854775807,"max_age":5,"admit_after":2}`
	if got, err := json.Marshal(everyOption); string(got) != want {
		t.Errorf("got %s, %v", got, err)
	}
	var back Spec
	if err := json.Unmarshal([]byte(want), &back); err != nil || back != everyOption {
		t.Errorf("got %v, %v", back, err)
	}
	wantError(t, json.Unmarshal([]byte(`{"initializer":"ones"}`), &back), status.Argument, `"ones"`)
}

func decode(encoded []byte) (Spec, error) {
	reader := wire.Read(encoded)
	return ReadSpec(&reader)
}

func TestSpecCrossesTheWireWholeOrNotAtAll(t *testing.T) {
	encoded := everyOption.Append(nil)
	if got, err := decode(encoded); err != nil || got != everyOption {
		t.Errorf("got %v, %v", got, err)
	}
	for length := range encoded {
		if got, err := decode(encoded[:length]); err == nil {
			t.Errorf("%d bytes read as %v", length, got)
		}
	}
}

func FuzzReadSpec(f *testing.F) {
	for _, spec := range []Spec{everyOption, {Dim: 1}, {Dim: 1, Mean: math.NaN()}} {
		f.Add([]byte(spec.Append(nil)))
	}
	f.Fuzz(func(t *testing.T, encoded []byte) {
		spec, err := decode(encoded)
		if err != nil {
			return
		}
		if again, err := decode(spec.Append(nil)); err != nil || again != spec || spec.Check() != nil {
			t.Fatalf("%v reads back as %v, %v", spec, again, err)
		}
		table := New(spec, 1)
		defer table.Free()
		push(t, table, 1)
		for _, value := range read(table, 1) {
			if math.IsNaN(float64(value)) || math.IsInf(float64(value), 0) {
				t.Fatalf("%v has a first value of %v", spec, value)
			}
		}
	})
}

func TestHomeIsPinned(t *testing.T) {
	got := [...]int{Home(0, 1000), Home(1, 1000), Home(-1, 1000), Home(math.MaxInt64, 1000)}
	if got != [...]int{883, 566, 893, 165} {
		t.Errorf("got %v", got)
	}
}

func TestPatternedIDsSpreadOverServersAndEachIndex(t *testing.T) {
	const parts, perPart = 4, 2000
	for _, servers := range []int{1, 2, 3, 8} {
		for _, stride := range []int64{1, -1, 24, 1 << 32, 1 << 47} {
			counts := make([]int, servers*parts)
			for i := range int64(len(counts) * perPart) {
				counts[Home(i*stride, servers)*parts+int(tagOf(i*stride)>>30)]++
			}
			for _, count := range counts {
				if math.Abs(float64(count-perPart)) > 5*math.Sqrt(perPart) {
					t.Fatalf("a stride of %d on %d servers gives %v", stride, servers, counts)
				}
			}
		}
	}
}
