package checkpoint

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/compress"
)

// The planes that compression carries from push to push. They are float32.
const (
	Residual = "residual"
	Momentum = "momentum"
)

// Servers stands in for a worker's rank.
const Servers = -1

// Compression is a store's codecs, and what they carry from push to push.
type Compression struct {
	// Default is the parameters for keys that Codecs lacks, as compress.New takes them.
	Default map[string]string `json:"default"`
	Codecs  []Codec           `json:"codecs,omitempty"`
	// Workers has one element for each rank, even if that carries nothing.
	Workers [][]Feedback `json:"workers"`
	Servers []Feedback   `json:"servers,omitempty"`
}

// Codec is for one key, or for the all-reduces of one name.
type Codec struct {
	KeyName
	Parameters map[string]string `json:"parameters"`
}

// Feedback is what one worker, or the servers together, carry for a key or a named all-reduce.
type Feedback struct {
	KeyName
	AllReduce bool `json:"all_reduce,omitempty"`
	Form
	Pushes uint64   `json:"pushes,omitempty"`
	Runs   []Run    `json:"runs,omitempty"`
	Planes []string `json:"planes,omitempty"`
}

// Run is a stretch of elements that one codec last compressed, at one learning rate. Codec is empty if none did.
type Run struct {
	Elements int     `json:"elements"`
	Codec    string  `json:"codec,omitempty"`
	Rate     float64 `json:"lr,omitempty"`
}

// Of is what a worker or Servers carries.
func (c *Compression) Of(holder int) []Feedback {
	if holder == Servers {
		return c.Servers
	}
	return c.Workers[holder]
}

// feedbackPlane is the key and plane of the entry that has all of a holder's planes, end to end.
func feedbackPlane(holder int) (key int, plane string) {
	if holder == Servers {
		return feedbackKey(holder), "feedback.servers"
	}
	return feedbackKey(holder), "feedback.worker." + strconv.Itoa(holder)
}

// feedbackKey is negative, and is its own inverse.
func feedbackKey(holder int) int { return Servers - 1 - holder }

// holderOf undoes feedbackPlane. It returns false for the index of a key.
func holderOf(key int) (holder int, isFeedback bool) { return feedbackKey(key), key < 0 }

// entries has one flat tensor for each holder, which keeps the header small in a job with many workers.
func (c *Compression) entries() (entries []entry) {
	for holder := Servers; c != nil && holder < len(c.Workers); holder++ {
		var elements int64
		for _, kept := range c.Of(holder) {
			spec, _ := kept.Spec()
			elements += int64(len(kept.Planes) * spec.Elements())
		}
		if key, name := feedbackPlane(holder); elements > 0 {
			entries = append(entries, entry{key: key, plane: name, kind: feedbackRole, name: name, spec: tensor.Spec{DType: tensor.Float32, Shape: []int64{elements}}})
		}
	}
	return entries
}

type compressionSection struct {
	sectionHead
	Compression
}

func (c *catalog) decodeCompression(text []byte) error {
	var section compressionSection
	err := decodeStrictly(text, &section)
	c.Compression = &section.Compression
	return err
}

func (c *Compression) check(keys []Key) error {
	if c == nil {
		return nil
	}
	if err := c.checkCodecs(); err != nil {
		return err
	}
	dense := make(map[string]tensor.Spec, len(keys))
	for i := range keys {
		if keys[i].Table == nil {
			dense[keys[i].Label()] = keys[i].Spec
		}
	}
	for holder := Servers; holder < len(c.Workers); holder++ {
		if err := checkHolder(c.Of(holder), holder, dense); err != nil {
			_, name := feedbackPlane(holder)
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

func (c *Compression) checkCodecs() error {
	if _, err := compress.New(c.Default); err != nil {
		return fmt.Errorf("the default compression: %w", err)
	}
	seen := map[string]bool{}
	for _, codec := range c.Codecs {
		key, err := codec.Key()
		if err != nil {
			return fmt.Errorf("the key of a codec: %w", err)
		}
		if _, err := compress.New(codec.Parameters); err != nil {
			return fmt.Errorf("the compression of key %s: %w", key.Label(), err)
		}
		if seen[key.Label()] {
			return fmt.Errorf("key %s has two codecs", key.Label())
		}
		seen[key.Label()] = true
	}
	return nil
}

func checkHolder(all []Feedback, holder int, dense map[string]tensor.Spec) error {
	seen, total := map[string]bool{}, int64(0)
	for _, kept := range all {
		key, keyErr := kept.Key()
		spec, specErr := kept.Spec()
		if err := errors.Join(keyErr, specErr); err != nil {
			return err
		}
		label := "key " + key.Label()
		if stored, found := dense[key.Label()]; kept.AllReduce && key.Named {
			label = fmt.Sprintf("the all-reduce %s of %v", key.Label(), spec)
		} else if kept.AllReduce || !found || !stored.Equal(spec) {
			return fmt.Errorf("there is no %s of %v", label, spec)
		}
		if seen[label] {
			return fmt.Errorf("%s appears twice", label)
		}
		seen[label] = true
		if err := kept.check(spec, holder); err != nil {
			return fmt.Errorf("%s: %w", label, err)
		}
		total += int64(len(kept.Planes) * spec.Elements())
		if err := (tensor.Spec{DType: tensor.Float32, Shape: []int64{total}}).Check(); err != nil {
			return err
		}
	}
	return nil
}

func (f *Feedback) check(spec tensor.Spec, holder int) error {
	if err := spec.Check(); err != nil {
		return err
	}
	if spec.DType.Accumulator() != tensor.Float32 {
		return fmt.Errorf("it is %v, which is never compressed", spec.DType)
	}
	if f.Pushes > math.MaxInt64 {
		return fmt.Errorf("its push count of %d is out of range", f.Pushes)
	}
	for i, plane := range f.Planes {
		if plane != Residual && (plane != Momentum || holder == Servers) || slices.Contains(f.Planes[:i], plane) {
			return fmt.Errorf("its plane %q is unknown, or appears twice", plane)
		}
	}
	left := spec.Elements()
	for _, run := range f.Runs {
		if run.Elements <= 0 || run.Elements > left || run.Rate < 0 {
			return fmt.Errorf("its run of %d elements at a rate of %v is out of range", run.Elements, run.Rate)
		}
		if run.Codec != "" && !knownCodec(run.Codec) {
			return fmt.Errorf("its codec %q is unknown", run.Codec)
		}
		left -= run.Elements
	}
	if left > 0 {
		return fmt.Errorf("its runs leave out %d elements", left)
	}
	return nil
}

// knownCodec allows for the codecs that have to be given a k.
func knownCodec(name string) bool {
	_, plain := compress.New(map[string]string{"type": name})
	_, withK := compress.New(map[string]string{"type": name, "k": "1"})
	return plain == nil || withK == nil
}
