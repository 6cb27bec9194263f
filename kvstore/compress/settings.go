package compress

import (
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
)

// Settings are a codec and its parameters. They are immutable, and safe for concurrent use. Nil stands for no
// compression, and has a Name, String, Values and Encoded.
type Settings struct {
	name    string
	values  map[string]string // the parameters that differ from their defaults, each in one spelling
	encoded []byte
	codec   codec

	returns, feedback bool
	flush, undo       bool
	mu                float32
	rate              float64
	minBytes          int
	small             *Settings // see ForSmallKeys
}

// A kind is a value of the parameter "type".
type kind struct {
	// mxnet's codecs always keep a residual, work in one direction, and take none of the common parameters.
	mxnet, feedback bool
	read            func(p *parser) codec
}

var kinds = map[string]kind{
	"2bit": {mxnet: true, feedback: true, read: func(p *parser) codec {
		return twoBit{threshold: p.single("threshold", 0.5, "a number above 0", func(t float32) bool { return t > 0 })}
	}},
	"1bit": {mxnet: true, feedback: true, read: func(p *parser) codec {
		return oneBit{threshold: p.single("threshold", 0.5, "a finite number", func(float32) bool { return true })}
	}},
	"onebit":    {feedback: true, read: func(p *parser) codec { return scaledSign{scaling: p.flag("scaling", true)} }},
	"topk":      {feedback: true, read: func(p *parser) codec { return topK{k: p.quota()} }},
	"randomk":   {feedback: true, read: func(p *parser) codec { return randomK{k: p.quota(), seed: p.seed()} }},
	"dithering": {read: readDithering},
	"fp16":      {read: func(*parser) codec { return half{tensor.Float16} }},
	"bf16":      {read: func(*parser) codec { return half{tensor.BFloat16} }},
	"int8": {feedback: true, read: func(p *parser) codec {
		return blockInt8{p.integer("block", 256, minBlock, maxElements)}
	}},
}

var aliases = map[string]string{"float16": "fp16", "bfloat16": "bf16"}

func readDithering(p *parser) codec {
	c := dithering{natural: p.either("partition", "linear", "natural"), l2: p.either("normalize", "max", "l2")}
	most := maxLinearLevels
	if c.natural {
		most = maxNaturalLevels
	}
	p.require("k", "the number of levels")
	c.levels = p.integer("k", 0, 1, most)
	c.seed = p.seed()
	return c
}

// New checks a user's parameters. It returns nil if there are none, or if the type is "none".
func New(parameters map[string]string) (*Settings, error) {
	if len(parameters) == 0 {
		return nil, nil
	}
	name, err := typeOf(parameters)
	if err != nil {
		return nil, err
	}
	p := &parser{codec: name, given: parameters, kept: map[string]string{}}
	if name == "none" {
		return nil, p.finish()
	}
	kind := kinds[name]
	s := &Settings{name: name, values: p.kept, codec: kind.read(p), returns: !kind.mxnet, feedback: kind.feedback}
	if !kind.mxnet {
		s.feedback = p.flag("ef", kind.feedback)
		s.mu = p.momentum()
		s.rate = p.number("lr", 0, 64, "a number that is not negative", func(rate float64) bool { return rate >= 0 })
		s.minBytes = p.integer("min_bytes", 0, 0, math.MaxInt)
	}
	s.flush = p.flag("flush", false)
	s.undo = p.flag("undo", false)
	if err := p.finish(); err != nil {
		return nil, err
	}
	s.encoded = []byte(name)
	for _, parameter := range slices.Sorted(maps.Keys(s.values)) {
		s.encoded = append(s.encoded, " "+parameter+"="+s.values[parameter]...)
	}
	if s.mu != 0 && s.minBytes > 0 {
		whole := s.Values()
		whole["flush"] = "true"
		delete(whole, "min_bytes")
		s.small, err = New(whole)
	}
	return s, err
}

func typeOf(parameters map[string]string) (string, error) {
	var name string
	for _, parameter := range []string{"type", "compressor"} {
		text, given := parameters[parameter]
		if !given {
			continue
		}
		found := strings.ToLower(text)
		if alias, ok := aliases[found]; ok {
			found = alias
		}
		if _, ok := kinds[found]; !ok && found != "none" {
			return "", status.Errorf(status.Argument, "unknown compression type %q: use %s", text, kindNames())
		}
		if name != "" && name != found {
			return "", status.Errorf(status.Argument,
				"compression has the type %s and the compressor %s: give only one", name, found)
		}
		name = found
	}
	if name == "" {
		return "", status.Errorf(status.Argument, "compression needs the parameter \"type\": use %s", kindNames())
	}
	return name, nil
}

func kindNames() string { return strings.Join(slices.Sorted(maps.Keys(kinds)), ", ") + " or none" }

// Decode undoes Encoded, and refuses any other spelling.
func Decode(encoded []byte) (*Settings, error) {
	const maxEncodedBytes = 512
	if len(encoded) == 0 {
		return nil, nil
	}
	if len(encoded) > maxEncodedBytes {
		return nil, wire.Malformed("compression settings of %d bytes", len(encoded))
	}
	parameters := map[string]string{}
	for field := range strings.SplitSeq("type="+string(encoded), " ") {
		name, value, _ := strings.Cut(field, "=")
		parameters[name] = value
	}
	s, err := New(parameters)
	if err != nil || !slices.Equal(s.Encoded(), encoded) {
		return nil, wire.Malformed("the compression settings %q", encoded)
	}
	return s, nil
}

// Encoded is short, and equal for settings that mean the same. The caller must not change it.
func (s *Settings) Encoded() []byte {
	if s == nil {
		return nil
	}
	return slices.Clip(s.encoded)
}

// Name is the codec's type.
func (s *Settings) Name() string {
	if s == nil {
		return "none"
	}
	return s.name
}

// String gives the type and the parameters that differ from their defaults, as in "topk k=0.01".
func (s *Settings) String() string {
	if s == nil {
		return s.Name()
	}
	return string(s.encoded)
}

// Values returns parameters from which New makes the same settings.
func (s *Settings) Values() map[string]string {
	values := map[string]string{"type": s.Name()}
	if s != nil {
		maps.Copy(values, s.values)
	}
	return values
}

// Returns reports whether the sum is compressed on its way back.
func (s *Settings) Returns() bool { return s.returns }

// KeepsResidual reports whether Encode should be given a residual.
func (s *Settings) KeepsResidual() bool { return s.feedback }

// KeepsMomentum reports whether a worker should give Encode a momentum.
func (s *Settings) KeepsMomentum() bool { return s.mu != 0 }

// KeepsUndo reports whether a push should keep a copy of the residual and momentum that it found.
func (s *Settings) KeepsUndo() bool { return s.undo }

// Rate is the learning rate "lr", or 0 if none was given.
func (s *Settings) Rate() float64 { return s.rate }

// Skips reports whether a key is so small that it travels whole.
func (s *Settings) Skips(keyBytes int) bool { return keyBytes < s.minBytes }

// ForSmallKeys is nil, unless there is momentum: the optimizer has none then, so a key that travels whole still needs it.
func (s *Settings) ForSmallKeys() *Settings { return s.small }
