package worker

import (
	"cmp"
	"fmt"
	"io"
	"math"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/snapshot"
)

// Load restores a checkpoint. Every member calls it, and the leader alone opens the directory.
func (s *Store) Load(directory string) (*node.Task, error) {
	return s.runExclusive("load", func(p *procedure) error {
		l := loader{encoded: map[*checkpoint.Optimizer][]byte{nil: nil}, decoded: map[string]*optim.Settings{"": nil}}
		err := together(p, func(members *lockstep) error {
			l.lockstep = members
			return l.load(directory)
		})
		if err != nil && l.changed {
			// It must never serve half a checkpoint.
			s.Node.Loop.Do(func() { s.Fail(fmt.Errorf("%s has failed partway through a load: %w", s.Label, err)) })
		}
		if err == nil {
			savers.loaded(s, directory)
		}
		return err
	})
}

// loader is one member's part in a load.
type loader struct {
	*lockstep
	// changed is set while the store holds a part of the checkpoint.
	changed bool
	// Keys that have the same optimizer share its settings: on the leader as it lists them, and on every member as it reads that.
	encoded map[*checkpoint.Optimizer][]byte
	decoded map[string]*optim.Settings
}

func (l *loader) load(directory string) (outcome error) {
	var reader *checkpoint.Reader
	var listing wire.Fields
	if l.leads() {
		if reader, outcome = checkpoint.Open(checkpoint.WithProgress(l.ctx, l.keepAlive), directory); outcome == nil {
			defer reader.Close()
			listing, outcome = l.list(reader)
		}
	}
	listed, err := l.share(l.leader, outcome, listing)
	if err != nil {
		return err
	}
	l.changed = true
	err = l.restore(listed, reader)
	if err == nil || l.store.Elastic && l.leads() {
		_, err = l.share(l.leader, err, nil) // This tells the others whether the leader lived to finish.
	}
	if err != nil {
		return err
	}
	l.changed = false
	return l.pause()
}

// restore takes a nil reader on all members but the leader.
func (l *loader) restore(listed *wire.Reader, reader *checkpoint.Reader) error {
	if err := l.adopt(listed); err != nil {
		return err
	}
	compression, err := readCompression(listed)
	if err == nil {
		err = l.adoptCompression(compression)
	}
	residuals := residualTransfer{lockstep: l.lockstep}
	if err == nil && l.store.Elastic {
		err = residuals.scatter(nil, nil) // An elastic store keeps no worker's residuals in checkpoints.
	} else if err == nil {
		err = residuals.scatter(compression, reader)
	}
	if err != nil || reader == nil {
		return err
	}
	return l.install(reader)
}

func keyOf(saved *checkpoint.Key) Key {
	return Key{Named: saved.Named, Name: saved.Name, Number: saved.Number}
}

func (l *loader) appendOptimizer(fields wire.Fields, saved *checkpoint.Optimizer) (wire.Fields, error) {
	if _, found := l.encoded[saved]; !found {
		settings, err := optim.New(saved.Class, saved.Settings)
		if err != nil {
			return nil, err
		}
		l.encoded[saved] = settings.Encoded()
	}
	return fields.Bytes(l.encoded[saved]), nil
}

func (l *loader) readOptimizer(listed *wire.Reader) (*optim.Settings, error) {
	encoded := listed.Bytes()
	if settings, found := l.decoded[string(encoded)]; found {
		return settings, listed.Err()
	}
	settings, err := optim.Decode(encoded)
	if err == nil {
		l.decoded[string(encoded)] = settings
	}
	return settings, err
}

// checkFits refuses a saved key that cannot be loaded into known, which is nil if the store lacks the key.
func checkFits(saved *checkpoint.Key, known *entry) error {
	key := keyOf(saved)
	if err := key.Check(); err != nil {
		return err
	}
	if saved.Table == nil {
		if err := checkStateFits(key.String(), saved.Spec, saved.StateClass); err != nil {
			return err
		}
	}
	form := formOf(saved)
	switch {
	case known == nil:
		return nil
	case form.Table == nil && form.Agrees(known.Form):
		return nil
	case form.Table != nil && known.Table != nil && form.Table.Dim == known.Table.Dim && form.Table.Height == known.Table.Height:
		return nil // Its first values and limits may differ.
	}
	return status.Errorf(status.Mismatch, "the checkpoint has key %v as %v, but the store holds it as %v; nothing was loaded", key, form, known.Form)
}

// checkRenamed refuses a checkpoint that has a key's values under another name, since that key would resume untrained.
// The sign is a key on each side that the other side lacks, of one form. A key from an earlier load has its values.
func (s *Store) checkRenamed(saved []checkpoint.Key) error {
	describe := func(form protocol.Form) string {
		if form.Table != nil {
			return fmt.Sprint(form.Table.Dim, form.Table.Height)
		}
		return form.Spec.String()
	}
	restored, onlySaved := map[*entry]bool{}, map[string]Key{}
	for i := range saved {
		key := keyOf(&saved[i])
		if known := s.keys[key]; known != nil {
			restored[known] = true
		} else {
			onlySaved[describe(formOf(&saved[i]))] = key
		}
	}
	for _, known := range s.userKeys {
		if other, found := onlySaved[describe(known.Form)]; found && !restored[known] && !known.loaded {
			return status.Errorf(status.Mismatch, "the checkpoint lacks key %s, but has key %v of the same shape, which the store lacks; "+
				"nothing was loaded. If the key was renamed, use its saved name. If it is new, init it after the load", known.name, other)
		}
	}
	return nil
}

func formOf(saved *checkpoint.Key) protocol.Form {
	if saved.Table == nil {
		return protocol.Form{Spec: saved.Spec}
	}
	return protocol.TableForm(saved.Table.Options)
}

// list holds the checkpoint against the store, and encodes what every member must know of it.
func (l *loader) list(reader *checkpoint.Reader) (wire.Fields, error) {
	listing, err := l.appendOptimizer(wire.Fields(nil).Int(len(reader.Contents.Keys)), reader.Contents.Default)
	for i := 0; err == nil && i < len(reader.Contents.Keys); i++ {
		saved := &reader.Contents.Keys[i]
		key, form := keyOf(saved), formOf(saved)
		known := l.store.keys[key]
		if err := checkFits(saved, known); err != nil {
			return nil, err
		}
		if known != nil {
			form = known.Form // The store's limits stay in force.
		} else if form.Table != nil {
			if err := l.locked(func() error { return l.store.checkStorage(key, *form.Table) }); err != nil {
				return nil, fmt.Errorf("%w, or make the table without max_memory before the load; nothing was loaded", err)
			}
		}
		listing, err = l.appendOptimizer(form.Append(listing.Text(key.String())), saved.Optimizer)
		l.keepAlive()
	}
	if err == nil {
		err = l.store.checkRenamed(reader.Contents.Keys)
	}
	if err != nil {
		return nil, err
	}
	return appendCompression(listing, reader.Contents.Compression)
}

// listedKey is what list says of one key.
type listedKey struct {
	key      Key
	form     protocol.Form
	settings *optim.Settings
}

func (l *loader) readKey(listed *wire.Reader) (listedKey, error) {
	key, keyErr := ParseKey(listed.Text())
	form, formErr := protocol.ReadForm(listed)
	settings, err := l.readOptimizer(listed)
	return listedKey{key, form, settings}, cmp.Or(keyErr, formErr, err)
}

// initsAtOnce keeps each request short of its deadline, however many keys there are.
const initsAtOnce = 4096

// adopt creates the keys that are missing, as zeros or empty tables, and takes over every key's optimizer.
func (l *loader) adopt(listed *wire.Reader) error {
	count := listed.Int(math.MaxInt32)
	forFutureKeys, err := l.readOptimizer(listed)
	for ; err == nil && count > 0; count -= initsAtOnce {
		err = l.adoptKeys(listed, min(count, initsAtOnce))
	}
	if err != nil {
		return err
	}
	return l.locked(func() error {
		l.store.defaultSettings = forFutureKeys
		return nil
	})
}

func (l *loader) adoptKeys(listed *wire.Reader, count int) (err error) {
	s := l.store
	var all []listedKey
	var dense []Key
	var values []tensor.Tensor
	for err == nil && len(all) < count {
		var next listedKey
		next, err = l.readKey(listed)
		all = append(all, next)
		if next.form.Table == nil {
			dense = append(dense, next.key)
			values = append(values, tensor.Tensor{Spec: next.form.Spec})
		} else if err == nil {
			err = l.do(func() (*node.Request, error) { return s.startTable(&call{loading: true}, next.key, *next.form.Table) })
		}
	}
	if err != nil {
		return err
	}
	return l.do(func() (*node.Request, error) {
		request, err := s.start(&call{verb: verbInit, loading: true}, dense, values, nil)
		for i := 0; err == nil && i < count; i++ {
			s.keys[all[i].key].setOptimizer(all[i].settings)
			s.keys[all[i].key].loaded = true
		}
		return request, err
	})
}

// adoptCompression takes over the codecs, and creates the keys that stand behind named all-reduces.
func (l *loader) adoptCompression(saved *checkpoint.Compression) error {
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
			hidden = append(hidden, key)
			values = append(values, tensor.Tensor{Spec: spec})
		}
	}
	return l.do(func() (*node.Request, error) {
		l.store.codecs = chosen
		if hidden == nil {
			return nil, nil
		}
		request, err := l.store.start(&call{verb: verbInit}, hidden, values, nil)
		l.store.hidden.keepAll()
		return request, err
	})
}

// install sends the servers their part of the checkpoint.
func (l *loader) install(reader *checkpoint.Reader) (err error) {
	servers := &snapshot.Pipeline{Servers: progressing{l.lockstep}}
	stream := &snapshot.Stream{Servers: servers}
	saved := reader.Contents.Keys
	layoutOf := func(index int) *protocol.Layout { return l.store.keys[keyOf(&saved[index])].layout }
	// What only some workers have pushed was computed from the weights that the load replaces.
	// The load's last barrier brings every member the news.
	for i := 0; err == nil && i < len(saved); i++ {
		err = l.discardRounds(servers, layoutOf(i))
	}
	err = cmp.Or(err, servers.Flush())
	for i := 0; err == nil && i < len(saved); i++ {
		key, class := layoutOf(i), saved[i].StateClass
		if key.Table != nil {
			err = snapshot.WriteTable(servers, key, reader.History(i))
			continue
		}
		err = servers.Tell(key, snapshot.ToEveryPart(key, &protocol.Reset{State: protocol.State{Class: class, Steps: saved[i].Steps}, Loading: true}))
		for _, plane := range saved[i].Planes {
			if err == nil {
				err = stream.WritePlane(key, snapshot.PlaneNamed(plane, class), class, reader.Dense(i, plane))
			}
		}
	}
	if err == nil {
		err = l.installResiduals(stream, reader)
	}
	err = cmp.Or(err, servers.Flush())
	for i := 0; err == nil && i < len(saved); i++ {
		err = servers.Tell(layoutOf(i), snapshot.ToEveryPart(layoutOf(i), new(protocol.Loaded)))
	}
	return cmp.Or(err, servers.Flush())
}

// progressing counts each request as progress.
type progressing struct{ *lockstep }

func (p progressing) Start(calls []snapshot.Call, take func(int, protocol.Message) error) (func() error, error) {
	p.keepAlive()
	return p.lockstep.Start(calls, take)
}

// discardRounds has a replicated store answer, or a replay could close a round after its values had been replaced.
func (l *loader) discardRounds(answering snapshot.Servers, key *protocol.Layout) error {
	requests := snapshot.ToEveryPart(key, &protocol.Discard{Step: l.store.step})
	if l.store.Replicated() {
		return answering.Tell(key, requests)
	}
	l.keepAlive()
	return l.Tell(key, requests)
}

// installResiduals replaces the servers' residuals of every key.
func (l *loader) installResiduals(stream *snapshot.Stream, reader *checkpoint.Reader) (err error) {
	for _, key := range l.store.keysInOrder() {
		if layout := l.store.keys[key].layout; err == nil && layout.Table == nil {
			err = stream.Servers.Tell(layout, snapshot.ToEveryPart(layout, new(protocol.DropResiduals)))
		}
	}
	saved, plane := reader.Contents.Compression, reader.Feedback(checkpoint.Servers)
	for i := 0; err == nil && saved != nil && i < len(saved.Servers); i++ {
		key, _ := feedbackKey(&saved.Servers[i])
		known := l.store.keys[key]
		byChunk := make([]protocol.Residual, known.grid.Chunks)
		for chunk, run := range runsByChunk(saved.Servers[i].Runs, known.grid) {
			byChunk[chunk] = protocol.Residual{Codec: run.Codec, Rate: run.Rate}
		}
		var in io.Reader
		if len(saved.Servers[i].Planes) > 0 {
			in = plane
		}
		err = stream.WriteResiduals(known.layout, byChunk, in)
	}
	return err
}
