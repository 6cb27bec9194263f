package checkpoint

import (
	"bytes"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

func TestACompressionSectionThatDoesNotAddUpIsRefused(t *testing.T) {
	spec := tensor.Spec{DType: tensor.Float32, Shape: []int64{4}}
	for want, spoil := range map[string]func(*Compression, *Feedback){
		"":                    func(*Compression, *Feedback) {},
		"default compression": func(c *Compression, _ *Feedback) { c.Default = map[string]string{"type": "zip"} },
		"two codecs":          func(c *Compression, f *Feedback) { c.Codecs = []Codec{{KeyName: f.KeyName}, {KeyName: f.KeyName}} },
		"exactly one of":      func(_ *Compression, f *Feedback) { f.KeyName = KeyName{} },
		"no key 7":            func(_ *Compression, f *Feedback) { f.KeyName = NameOf(false, "", 7) },
		`no key "w"`:          func(_ *Compression, f *Feedback) { f.Shape = []int64{5} },
		"never compressed":    func(_ *Compression, f *Feedback) { f.AllReduce, f.DType = true, "I32" },
		"negative dimension":  func(_ *Compression, f *Feedback) { f.AllReduce, f.Shape = true, []int64{-1} },
		`"w" appears twice`:   func(c *Compression, f *Feedback) { c.Workers[0] = []Feedback{*f, *f} },
		`plane "momentum"`:    func(c *Compression, f *Feedback) { c.Servers = []Feedback{*f} },
		"push count":          func(_ *Compression, f *Feedback) { f.Pushes = 1 << 63 },
		"run of 5":            func(_ *Compression, f *Feedback) { f.Runs[0].Elements = 5 },
		"rate of -1":          func(_ *Compression, f *Feedback) { f.Runs[0].Rate = -1 },
		"leave out 1":         func(_ *Compression, f *Feedback) { f.Runs[0].Elements = 3 },
		`codec "zip"`:         func(_ *Compression, f *Feedback) { f.Runs[0].Codec = "zip" },
	} {
		compression := &Compression{Workers: [][]Feedback{{{
			KeyName: NameOf(true, "w", 0), Form: FormOf(spec), Runs: []Run{{4, "topk", 0.1}}, Planes: []string{Residual, Momentum},
		}}}}
		spoil(compression, &compression.Workers[0][0])
		keys := []Key{{Named: true, Name: "w", Spec: spec, Planes: []string{Value}}}
		var text bytes.Buffer
		must(t, newCatalog(&Contents{Keys: keys, Compression: compression}).encode(&text))
		decoded := new(catalog)
		for line := range bytes.Lines(text.Bytes()) {
			must(t, decoded.decodeSection(line))
		}
		err := decoded.checkAll()
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
