package compress

import (
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
)

func TestSettingsHaveOneSpelling(t *testing.T) {
	for text, want := range map[string]string{
		"":                                  "none",
		"none":                              "none",
		"2bit threshold=0.50":               "2bit",
		"1bit threshold=-0":                 "1bit threshold=0",
		"compressor=onebit ef=vanilla":      "onebit",
		"onebit scaling=False ef=none":      "onebit ef=false scaling=false",
		"topk k=1e-2 momentum=nesterov":     "topk k=0.01 momentum=0.9",
		"randomk k=8.0 seed=007 momentum=0": "randomk k=8 seed=7",
		"float16 compressor=fp16 lr=0.1":    "fp16 lr=0.1",
		"bfloat16 min_bytes=65536":          "bf16 min_bytes=65536",

		"int8 block=256 momentum=nesterov momentum_mu=0.5": "int8 momentum=0.5",
		"dithering k=4 partition=linear normalize=L2":      "dithering k=4 normalize=l2",
	} {
		s := parse(t, text)
		decoded, err := Decode(s.Encoded())
		if err != nil {
			t.Fatal(text, err)
		}
		remade, err := New(s.Values())
		if err != nil || s.String() != want || decoded.String() != want || remade.String() != want {
			t.Errorf("%q is %q, decoded %q, remade %q (%v), want %q", text, s, decoded, remade, err, want)
		}
		if (s == nil) != (want == "none") || s.Name() != strings.Fields(want)[0] {
			t.Errorf("%q has the name %s", text, s.Name())
		}
	}
	for _, other := range []string{"none", "float16", "topk", "2bit threshold=0.5", "topk k=1 k=1", "fp16 "} {
		if _, err := Decode([]byte(other)); !isMalformed(err) {
			t.Errorf("%q: %v", other, err)
		}
	}
}

func TestWhatSettingsAskOfTheStore(t *testing.T) {
	type needs struct{ returns, residual, momentum bool }
	for text, want := range map[string]needs{
		"2bit": {residual: true}, "1bit": {residual: true}, "onebit": {true, true, false},
		"topk k=1": {true, true, false}, "randomk k=1": {true, true, false}, "int8": {true, true, false},
		"dithering k=1": {returns: true}, "fp16": {returns: true}, "bf16 ef=true momentum=0.9": {true, true, true},
	} {
		s := parse(t, text)
		if got := (needs{s.Returns(), s.KeepsResidual(), s.KeepsMomentum()}); got != want || s.Rate() != 0 || s.Skips(0) {
			t.Errorf("%s: %+v, want %+v", text, got, want)
		}
	}
	if s := parse(t, "onebit lr=0.1 min_bytes=64"); s.Rate() != 0.1 || !s.Skips(63) || s.Skips(64) {
		t.Errorf("%v has the wrong rate or size", s)
	}
}

func TestBadParametersAreExplained(t *testing.T) {
	for text, want := range map[string]string{
		"zip":                              `unknown compression type "zip": use 1bit, 2bit,`,
		"k=3":                              `needs the parameter "type"`,
		"topk compressor=onebit":           "give only one",
		"none k=3":                         `no parameter "k"`,
		"2bit ef=none":                     `no parameter "ef": it takes threshold`,
		"topk K=3":                         `no parameter "K": it takes k, ef,`,
		"topk":                             `needs the parameter "k"`,
		"dithering":                        "the number of levels",
		"2bit threshold=0":                 `threshold="0": it must be a number above 0`,
		"1bit threshold=1e39":              "a finite number",
		"topk k=nan":                       "a fraction between 0 and 1",
		"topk k=1.5":                       "a whole number of elements",
		"randomk k=1 seed=-1":              `seed="-1"`,
		"dithering k=32 partition=natural": "from 1 to 31",
		"dithering k=4 normalize=l1":       "max or l2",
		"int8 block=4":                     "from 8 to 65536",
		"onebit scaling=maybe":             "true or false",
		"onebit ef=corrected":              "vanilla",
		"onebit momentum=1":                "below 1, or nesterov",
		"onebit momentum_mu=0.5":           "needs momentum=nesterov",
		"fp16 lr=-1":                       "not negative",
		"fp16 min_bytes=%d":                `min_bytes="%d"`,
	} {
		s, err := New(parameters(text))
		if s != nil || status.CodeOf(err) != status.Argument || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v, want an argument error with %q", text, err, want)
		}
	}
}
