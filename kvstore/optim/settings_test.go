package optim

import (
	"bytes"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
)

func TestBadSettingsAreExplained(t *testing.T) {
	for _, test := range []struct {
		class string
		given values
		want  string
	}{
		{"lamb", nil, `"lamb": use one of sgd, adam, adamw, adagrad, rmsprop, ftrl`},
		{"sgd", values{"beta1": 0.9}, `no setting "beta1": its settings are lr, momentum, dampening`},
		{"adamw", values{"decoupled_weight_decay": 0}, "no setting"},
		{"sgd", values{"lr": -1}, "sgd's lr must be finite and at least 0, not -1"},
		{"sgd", values{"lr": math.NaN()}, "not NaN"},
		{"ftrl", values{"l1": math.Inf(1)}, "l1 must be finite"},
		{"adagrad", values{"rescale_grad": math.Inf(-1)}, "rescale_grad must be finite"},
		{"sgd", values{"nesterov": 1}, "nesterov needs a momentum"},
		{"sgd", values{"nesterov": 1, "momentum": 0.9, "dampening": 0.1}, "a dampening of 0"},
		{"adam", values{"beta2": 1}, "beta2 must be at least 0 and below 1"},
		{"adam", values{"amsgrad": 2}, "amsgrad must be false (0) or true (1)"},
		{"rmsprop", values{"alpha": 1.5}, "alpha must be from 0 to 1"},
		{"adam", values{"max_grad_norm": -1}, "at least 0"},
		{"sgd", values{"clip_norm": 1}, "max_grad_norm"},
	} {
		_, err := New(test.class, test.given)
		if status.CodeOf(err) != status.Argument || !strings.Contains(err.Error(), test.want) {
			t.Errorf("New(%q, %v) gave %v, want an argument error with %q", test.class, test.given, err, test.want)
		}
	}
}

func TestStringShowsTheRateAndWhatIsNotDefault(t *testing.T) {
	for want, settings := range map[string]*Settings{
		"adamw(lr=0.001)":                          mustNew(t, "adamw", values{"weight_decay": 0.01}),
		"sgd(lr=0.1, momentum=0.9, nesterov=true)": mustNew(t, "sgd", values{"nesterov": 1, "momentum": 0.9, "lr": 0.1}),
	} {
		if settings.String() != want {
			t.Errorf("got %v, want %s", settings, want)
		}
	}
}

func TestSettingsAreImmutable(t *testing.T) {
	given := values{"lr": 0.5, "momentum": 0.9}
	settings := mustNew(t, "sgd", given)
	given["lr"], settings.Values()["lr"] = 2, 3
	slower, err := settings.WithLearningRate(0.25)
	if err != nil || slower.String() != "sgd(lr=0.25, momentum=0.9)" || settings.String() != "sgd(lr=0.5, momentum=0.9)" {
		t.Errorf("got %v from %v, and error %v", slower, settings, err)
	}
	if _, err := settings.WithLearningRate(-1); status.CodeOf(err) != status.Argument {
		t.Errorf("a negative rate gave %v", err)
	}
}

func TestAnUnknownClassHasNoSlots(t *testing.T) {
	if names := SlotNames("lamb"); names != nil {
		t.Errorf("got %v", names)
	}
}

func TestEncodingIsCanonical(t *testing.T) {
	seen := map[string]bool{}
	for _, settings := range variants(t) {
		decoded, err := Decode(settings.Encoded())
		if err != nil || decoded.Class() != settings.Class() || !maps.Equal(decoded.Values(), settings.Values()) {
			t.Errorf("%v came back as %v, with error %v", settings, decoded, err)
		}
		if !bytes.Equal(mustNew(t, settings.Class(), settings.Values()).Encoded(), settings.Encoded()) {
			t.Errorf("spelling out the defaults of %v changes its bytes", settings)
		}
		if seen[string(settings.Encoded())] {
			t.Errorf("%v shares its bytes", settings)
		}
		seen[string(settings.Encoded())] = true
	}
	got := mustNew(t, "sgd", values{"momentum": 0.5, "lr": math.Copysign(0, -1)}).Encoded()
	if want := "sgd\x00" + "\x00\x00\x00\x00\x00\x00\x00\x00\x00" + "\x01\x00\x00\x00\x00\x00\x00\xe0\x3f"; string(got) != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestDecodeRefusesWhatEncodedCannotReturn(t *testing.T) {
	good := mustNew(t, "sgd", values{"lr": 0.5}).Encoded()
	header, entry := good[:4], good[4:]
	for name, encoded := range map[string][]byte{
		"empty":            nil,
		"no terminator":    good[:3],
		"truncated":        good[:len(good)-1],
		"repeated":         slices.Concat(good, entry),
		"unknown setting":  slices.Concat(header, []byte{99}, entry[1:]),
		"out of range":     slices.Concat(header, []byte{4}, entry[1:]),
		"explicit default": slices.Concat(header, []byte{1}, make([]byte, 8)),
	} {
		if _, err := Decode(encoded); status.CodeOf(err) != status.Argument {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func FuzzDecode(f *testing.F) {
	for _, settings := range variants(f) {
		f.Add(settings.Encoded())
	}
	f.Fuzz(func(t *testing.T, encoded []byte) {
		settings, err := Decode(encoded)
		if err != nil {
			if status.CodeOf(err) != status.Argument {
				t.Fatal(err)
			}
			return
		}
		if !bytes.Equal(mustNew(t, settings.Class(), settings.Values()).Encoded(), encoded) {
			t.Fatalf("%v is not canonical as %q", settings, encoded)
		}
		weights := normal[float32](seeded(), 19)
		got, want := newModel(weights), newModel(weights)
		got.step(best, settings, weights)
		want.step(portable, settings, weights)
		requireSameBits(t, settings.String(), got.weights, want.weights)
	})
}
