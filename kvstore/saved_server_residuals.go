package kvstore

import (
	"io"
	"slices"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/feedback"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// describeServerFeedback leaves out the keys whose sums have not been compressed.
func (e *errand) describeServerFeedback(keys []Key) (all []checkpoint.Feedback, err error) {
	for _, key := range keys {
		known := e.keys[key]
		chunks, hasResidual, err := e.askFeedback(known)
		if err != nil {
			return nil, err
		}
		kept := describeFeedback(key, known, chunks)
		if hasResidual {
			kept.Planes = []string{checkpoint.Residual}
		}
		if slices.ContainsFunc(kept.Runs, func(run checkpoint.Run) bool { return run.Codec != "" }) {
			all = append(all, kept)
		}
	}
	return all, nil
}

// askFeedback asks about every chunk, since one that travelled whole has kept an older rate than the rest.
func (e *errand) askFeedback(key *entry) (chunks []feedback.State, hasResidual bool, err error) {
	chunks = make([]feedback.State, key.grid.Chunks)
	err = e.eachStretch(key, protocol.ResidualPlane, "", func(run stretch) error {
		take := func(_ *engine.Peer, fields *wire.Reader, frame *wire.Frame) error {
			chunk := int(frame.Chunk)
			if chunk < run.first || chunk >= run.end {
				return wire.Malformed("chunk %d of key %s was described unasked", chunk, key.name)
			}
			told := protocol.ReadFeedback(fields)
			chunks[run.part.First+chunk], hasResidual = feedback.State{Codec: told.Codec, Rate: told.Rate}, fields.Bool() || hasResidual
			return nil
		}
		return e.do(func() (*core.Request, error) {
			q := e.beginQuery(new(query), e.verb+" of key "+key.name, take)
			for chunk := run.first; chunk < run.end; chunk++ {
				q.ask(run.peer, run.frame(protocol.Describe, chunk))
			}
			return &q.Request, nil
		})
	})
	return chunks, hasResidual, err
}

func (e *errand) readServerResiduals(all []checkpoint.Feedback, out io.Writer) (err error) {
	for i := 0; err == nil && i < len(all); i++ {
		if key, _ := feedbackKey(&all[i]); len(all[i].Planes) > 0 {
			err = e.readPlane(e.keys[key], protocol.ResidualPlane, "", out)
		}
	}
	return err
}

// installServerResiduals replaces those of every key.
func (e *errand) installServerResiduals(reader *checkpoint.Reader) (err error) {
	var all []checkpoint.Feedback
	if saved := reader.Contents.Compression; saved != nil {
		all = saved.Servers
	}
	err = e.do(func() (*core.Request, error) {
		for _, known := range e.keys {
			if known.table == nil {
				known.resetServerFeedback(0, known.grid.Chunks, checkpoint.Run{})
			}
		}
		return nil, nil
	})
	in := reader.Plane(checkpoint.FeedbackPlane(checkpoint.Servers))
	for i := 0; err == nil && i < len(all); i++ {
		key, _ := feedbackKey(&all[i])
		known := e.keys[key]
		err = e.do(func() (*core.Request, error) {
			known.labelServerFeedback(runsByChunk(all[i].Runs, known.grid))
			return nil, nil
		})
		if err == nil && len(all[i].Planes) > 0 && known.grid.Elements > 0 {
			err = e.writePlane(known, protocol.ResidualPlane, "", in)
		}
	}
	return err
}

func (e *entry) labelServerFeedback(byChunk []checkpoint.Run) {
	for first, end := 0, 1; end <= len(byChunk); end++ {
		if end == len(byChunk) || byChunk[end] != byChunk[first] {
			e.resetServerFeedback(first, end, byChunk[first])
			first = end
		}
	}
}

// resetServerFeedback leaves some of the key's chunks with the run's codec and rate, and no residual.
func (e *entry) resetServerFeedback(first, end int, run checkpoint.Run) {
	for i := range e.channels {
		c := &e.channels[i]
		if from, to := max(first-c.part.First, 0), min(end-c.part.First, c.part.Chunks); from < to {
			frame := stretch{channel: c, plane: protocol.ResidualPlane}.frame(protocol.Reset, from)
			frame.Meta = protocol.Feedback{Codec: run.Codec, Rate: run.Rate}.Append(nil).Int(to - from)
			c.peer.Post(frame)
		}
	}
}
