package table

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/bits"
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/wire"
)

// MaxWidth is the most elements that a row can have.
const MaxWidth = 16384

// RandomSeed, in place of a seed, asks the store to choose one. It is GW_RANDOM_SEED.
const RandomSeed uint64 = 0xffffffff7fffffff

// Initializer is the distribution of first values. The numbers are those of gradwire.h.
type Initializer uint8

// The initializers.
const (
	Zeros   Initializer = iota
	Uniform             // from Mean - Scale to Mean + Scale
	Normal              // with a standard deviation of Scale
)

var initializerNames = []string{"zeros", "uniform", "normal"}

func (i Initializer) String() string {
	if i > Normal {
		return fmt.Sprint(uint8(i))
	}
	return initializerNames[i]
}

func unknownInitializer(name string) error {
	return status.Errorf(status.Argument, "unknown initializer %q; use zeros, uniform or normal", name)
}

// MarshalText gives the name.
func (i Initializer) MarshalText() ([]byte, error) {
	if i > Normal {
		return nil, unknownInitializer(i.String())
	}
	return []byte(i.String()), nil
}

// UnmarshalText takes a name.
func (i *Initializer) UnmarshalText(text []byte) error {
	found := slices.Index(initializerNames, string(text))
	if found < 0 {
		return unknownInitializer(string(text))
	}
	*i = Initializer(found)
	return nil
}

// Spec is what workers must agree on about a table. gw_table_options describes the fields.
type Spec struct {
	Dim         int         `json:"dim"`
	Height      int64       `json:"height"` // callers hold ids to it; a Table takes any
	Mean        float64     `json:"mean"`
	Scale       float64     `json:"scale"`
	Seed        uint64      `json:"seed"`
	Initializer Initializer `json:"initializer"`
	Evict       bool        `json:"evict"`
	MaxRows     int64       `json:"max_rows"`
	MaxBytes    int64       `json:"max_bytes"`
	MaxAge      int64       `json:"max_age"`
	AdmitAfter  int64       `json:"admit_after"`
	DType       Precision   `json:"dtype,omitempty"`
	MaxMemory   int64       `json:"max_memory,omitempty"`
}

// Agrees reports whether two workers mean the same table. Their seeds may differ: the creator's is used.
func (s Spec) Agrees(other Spec) bool {
	other.Seed = s.Seed
	return s == other
}

// WithFirstValues takes from other what decides the value of a row that is not stored.
func (s Spec) WithFirstValues(other Spec) Spec {
	s.Initializer, s.Mean, s.Scale, s.Seed = other.Initializer, other.Mean, other.Scale, other.Seed
	return s
}

// limit is an option that is never negative, and that 0 turns off.
type limit struct {
	name  string
	value *int64
}

// limits are in their order on the wire.
func (s *Spec) limits() [6]limit {
	return [...]limit{
		{"height", &s.Height}, {"max_rows", &s.MaxRows}, {"max_bytes", &s.MaxBytes},
		{"max_age", &s.MaxAge}, {"admit_after", &s.AdmitAfter}, {"max_memory", &s.MaxMemory},
	}
}

// Budgeted reports whether the table has a limit on its rows or bytes.
func (s Spec) Budgeted() bool { return s.MaxRows > 0 || s.MaxBytes > 0 }

func (s Spec) admits() bool { return s.AdmitAfter > 1 }

// Check refuses a spec that no table can have.
func (s Spec) Check() error {
	for _, option := range s.limits() {
		if *option.value < 0 {
			return status.Errorf(status.Argument, "a table's %s cannot be negative (got %d); use 0 for none", option.name, *option.value)
		}
	}
	switch {
	case s.Dim < 1 || s.Dim > MaxWidth:
		return status.Errorf(status.Argument, "a table's dim must be from 1 to %d, not %d", MaxWidth, s.Dim)
	case s.Initializer > Normal:
		return unknownInitializer(s.Initializer.String())
	case s.DType > BFloat16:
		return unknownPrecision(s.DType.String())
	case math.IsNaN(s.Mean) || math.IsInf(s.Mean, 0):
		return status.Errorf(status.Argument, "a table's mean must be finite, not %v", s.Mean)
	case math.IsNaN(s.Scale) || math.IsInf(s.Scale, 0) || s.Scale < 0:
		return status.Errorf(status.Argument, "a table's scale must be finite and not negative, not %v", s.Scale)
	case math.Abs(s.Mean)+float64(maxDeviations*s.Scale) > s.DType.largest(): // unfused, so that all CPUs agree
		return status.Errorf(status.Argument, "a table's mean of %v and scale of %v are too large for %v", s.Mean, s.Scale, s.DType)
	case s.Evict && !s.Budgeted():
		return status.Errorf(status.Argument, "a table's evict needs a budget: set max_rows or max_bytes (max_age works without evict)")
	case s.capacity(1, State{}).rows == 0:
		return status.Errorf(status.Argument, "a table's max_bytes of %d is too small for one row: %s", s.MaxBytes, s.describeCost(State{}))
	}
	return nil
}

// String names the options that differ from GW_TABLE_INIT's, as in "a table of dim 16 (initializer=normal, seed=3)".
func (s Spec) String() string {
	var options []string
	show := func(name string, value, usual any) {
		if value != usual {
			options = append(options, fmt.Sprintf("%s=%v", name, value))
		}
	}
	show("dtype", s.DType, Float32)
	show("initializer", s.Initializer, Zeros)
	show("mean", s.Mean, 0.0)
	show("scale", s.Scale, 1.0)
	show("seed", s.Seed, uint64(0))
	for _, option := range s.limits() {
		show(option.name, *option.value, int64(0))
	}
	show("evict", s.Evict, false)
	if len(options) == 0 {
		return fmt.Sprintf("a table of dim %d", s.Dim)
	}
	return fmt.Sprintf("a table of dim %d (%s)", s.Dim, strings.Join(options, ", "))
}

// Append encodes a spec that passed Check.
func (s Spec) Append(fields wire.Fields) wire.Fields {
	fields = fields.Int(s.Dim).Int(int(s.Initializer)).Bool(s.Evict).Int(int(s.DType))
	for _, option := range s.limits() {
		fields = fields.Int(int(*option.value))
	}
	var words []byte
	for _, word := range [...]uint64{math.Float64bits(s.Mean), math.Float64bits(s.Scale), s.Seed} {
		words = binary.LittleEndian.AppendUint64(words, word)
	}
	return fields.Bytes(words)
}

// ReadSpec decodes a spec that passes Check.
func ReadSpec(reader *wire.Reader) (Spec, error) {
	s := Spec{Dim: reader.Int(MaxWidth), Initializer: Initializer(reader.Int(int(Normal))), Evict: reader.Bool()}
	s.DType = Precision(reader.Int(int(BFloat16)))
	for _, option := range s.limits() {
		*option.value = int64(reader.Int(math.MaxInt64))
	}
	words := reader.Bytes()
	if err := reader.Err(); err != nil {
		return Spec{}, err
	}
	if len(words) != 3*8 {
		return Spec{}, wire.Malformed("a table's mean, scale and seed take %d bytes", len(words))
	}
	s.Mean = math.Float64frombits(binary.LittleEndian.Uint64(words))
	s.Scale = math.Float64frombits(binary.LittleEndian.Uint64(words[8:]))
	s.Seed = binary.LittleEndian.Uint64(words[16:])
	if err := s.Check(); err != nil {
		return Spec{}, wire.Malformed("%v", err)
	}
	return s, nil
}

// golden is 2^64 over the golden ratio, the step of the SplitMix64 generator.
const golden = 0x9e3779b97f4a7c15

// mix is SplitMix64's output function: a bijection in which every bit affects every other.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// Home is the part of a table that holds an id. The offset keeps it independent of tagOf, so that a part's ids
// spread over the whole of its index.
func Home(id int64, parts int) int {
	home, _ := bits.Mul64(mix(uint64(id)+golden), uint64(parts))
	return int(home)
}
