package kvstore

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/feedback"
	"github.com/gradwire/gradwire/kvstore/placement"
)

// describeCompression is nil if there is no codec, and none has left anything behind.
func (e *errand) describeCompression(workers [][]checkpoint.Feedback) (*checkpoint.Compression, error) {
	saved := &checkpoint.Compression{Default: e.codecs.byDefault.Values(), Workers: workers}
	inUse := e.codecs.byDefault != nil
	for _, key := range slices.SortedFunc(maps.Keys(e.codecs.byKey), func(a, b Key) int { return cmp.Compare(a.String(), b.String()) }) {
		codec := e.codecs.byKey[key]
		saved.Codecs, inUse = append(saved.Codecs, checkpoint.Codec{KeyName: savedName(key), Parameters: codec.Values()}), inUse || codec != nil
	}
	// Servers carry nothing for a key that no worker has compressed.
	compressed := map[Key]bool{}
	for _, kept := range slices.Concat(workers...) {
		key, _ := feedbackKey(&kept)
		compressed[key] = true
	}
	if !inUse && len(compressed) == 0 {
		return nil, nil
	}
	var err error
	saved.Servers, err = e.describeServerFeedback(slices.DeleteFunc(e.keysInOrder(), func(key Key) bool { return !compressed[key] }))
	return saved, err
}

func savedName(key Key) checkpoint.KeyName { return checkpoint.NameOf(key.Named, key.Name, key.Number) }

// loadedName and feedbackKey take only what a store described, or what checkpoint.Open has checked.
func loadedName(name checkpoint.KeyName) Key {
	saved, _ := name.Key()
	return keyOf(&saved)
}

func feedbackKey(kept *checkpoint.Feedback) (Key, tensor.Spec) {
	key := loadedName(kept.KeyName)
	spec, _ := kept.Spec()
	if kept.AllReduce {
		key.Reduced = spec.String()
	}
	return key, spec
}

// describeFeedback lists no planes. chunks is nil if all are empty.
func describeFeedback(key Key, known *entry, chunks []feedback.State) checkpoint.Feedback {
	kept := checkpoint.Feedback{KeyName: savedName(key), AllReduce: key.Reduced != "", Form: checkpoint.FormOf(known.spec)}
	for chunk := 0; chunk < known.grid.Chunks && known.grid.Elements > 0; chunk++ {
		run := checkpoint.Run{Elements: known.grid.Length(chunk)}
		if chunks != nil {
			run.Codec, run.Rate = chunks[chunk].Codec, chunks[chunk].Rate
		}
		if last := len(kept.Runs) - 1; last >= 0 && kept.Runs[last].Codec == run.Codec && kept.Runs[last].Rate == run.Rate {
			kept.Runs[last].Elements += run.Elements
		} else {
			kept.Runs = append(kept.Runs, run)
		}
	}
	return kept
}

// runsByChunk gives each chunk the run of its first element, and the key of no elements nothing.
func runsByChunk(runs []checkpoint.Run, grid placement.Grid) (byChunk []checkpoint.Run) {
	covered := 0
	for _, run := range runs {
		for covered += run.Elements; len(byChunk) < grid.Chunks && len(byChunk)*grid.ChunkElements < covered; {
			byChunk = append(byChunk, run)
		}
	}
	return byChunk
}

// everyFeedback is the workers' and the servers'.
func everyFeedback(saved *checkpoint.Compression) []checkpoint.Feedback {
	return append(slices.Concat(saved.Workers...), saved.Servers...)
}

// appendCompression refuses names that a store cannot hold.
func appendCompression(fields wire.Fields, saved *checkpoint.Compression) (wire.Fields, error) {
	if saved == nil {
		return fields.Bytes(nil), nil
	}
	var err error
	for _, codec := range saved.Codecs {
		err = cmp.Or(err, loadedName(codec.KeyName).check())
	}
	for _, kept := range everyFeedback(saved) {
		err = cmp.Or(err, loadedName(kept.KeyName).check())
	}
	text, textErr := json.Marshal(saved)
	return fields.Bytes(text), cmp.Or(err, textErr)
}

func readCompression(listed *wire.Reader) (saved *checkpoint.Compression, err error) {
	if text := listed.Bytes(); len(text) > 0 {
		err = json.Unmarshal(text, &saved)
	}
	return saved, cmp.Or(err, listed.Err())
}

// adoptCompression takes over the codecs, and creates the keys that stand behind named all-reduces.
func (e *errand) adoptCompression(saved *checkpoint.Compression) error {
	if saved == nil {
		return nil
	}
	byDefault, err := compress.New(saved.Default)
	chosen := codecs{byDefault: byDefault}
	for i := 0; err == nil && i < len(saved.Codecs); i++ {
		if chosen.byKey == nil {
			chosen.byKey = map[Key]*compress.Settings{}
		}
		chosen.byKey[loadedName(saved.Codecs[i].KeyName)], err = compress.New(saved.Codecs[i].Parameters)
	}
	if err != nil {
		return err
	}
	var hidden []Key
	var values []tensor.Tensor
	for _, kept := range everyFeedback(saved) {
		if key, spec := feedbackKey(&kept); kept.AllReduce {
			hidden, values = append(hidden, key), append(values, tensor.Tensor{Spec: spec})
		}
	}
	return e.do(func() (*core.Request, error) {
		if e.codecs = chosen; hidden == nil {
			return nil, nil
		}
		return e.start(&call{verb: verbInit}, hidden, values, nil)
	})
}
