package worker

import (
	"cmp"
	"encoding/json"
	"slices"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/placement"
)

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

// describeFeedback lists no planes. labelOf gives a chunk's codec and rate.
func describeFeedback(key Key, known *entry, labelOf func(chunk int) (string, float64)) checkpoint.Feedback {
	kept := checkpoint.Feedback{KeyName: savedName(key), AllReduce: key.Reduced != "", Form: checkpoint.FormOf(known.Spec)}
	for chunk := 0; chunk < known.grid.Chunks && known.grid.Elements > 0; chunk++ {
		run := checkpoint.Run{Elements: known.grid.Length(chunk)}
		run.Codec, run.Rate = labelOf(chunk)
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
		err = cmp.Or(err, loadedName(codec.KeyName).Check())
	}
	for _, kept := range everyFeedback(saved) {
		err = cmp.Or(err, loadedName(kept.KeyName).Check())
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
