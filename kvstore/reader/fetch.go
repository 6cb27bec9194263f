package reader

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/kvstore/versions"
)

// Mixed is the number that a Fetch gives if it fails after it has begun to write. Any other that fails gives 0.
const Mixed = -1

// Fetch fills arrays with the newest version, and gives its number. It waits for up to timeout for one after newerThan to
// appear, and a negative timeout is the reader's.
//
// It remembers nothing about the arrays. It looks at what they hold and gets what differs, so it also repairs them.
func (r *Reader) Fetch(ctx context.Context, arrays []versions.Array, newerThan int64, timeout time.Duration) (number int64, err error) {
	sorted, err := versions.Sorted(arrays)
	if err == nil {
		err = checkOverlaps(sorted)
	}
	if err != nil {
		return 0, err
	}
	var wrote atomic.Bool
	err = r.withNewest(ctx, "fetching a version", newerThan, timeout, func(version *pinned, manifest versions.Manifest) error {
		if err := checkMatch(sorted, manifest, version.Number); err != nil {
			return err
		}
		into, err := place(sorted, manifest, version.Head)
		if err != nil {
			return err
		}
		if err := newTransfer(version, into, &wrote).runRelayed(); err != nil {
			return err
		}
		into.copyTied()
		number = version.Number
		return nil
	})
	if err != nil && wrote.Load() {
		return Mixed, errMixed(err)
	}
	return number, err
}

// errMixed is never a timeout or a mismatch, since those tell a caller that it may go on with the arrays that it has.
func errMixed(cause error) error {
	code := status.CodeOf(cause)
	if code == status.Timeout || code == status.Mismatch {
		code = status.PeerLost
	}
	return status.Errorf(code, "%v; the arrays now hold a mix of versions, and the next fetch repairs them", cause)
}

// Description lists a version's arrays, in the order of their names.
type Description struct {
	Version int64       `json:"version"`
	Arrays  []Described `json:"arrays"`
}

// Described is what Fetch needs an array to be.
type Described struct {
	Name  string  `json:"name"`
	Type  string  `json:"dtype"`
	Shape []int64 `json:"shape"`
}

// Describe says what the newest version holds. It waits as Fetch does.
func (r *Reader) Describe(ctx context.Context, newerThan int64, timeout time.Duration) (found Description, err error) {
	err = r.withNewest(ctx, "describing a version", newerThan, timeout, func(version *pinned, manifest versions.Manifest) error {
		found = Description{Version: version.Number, Arrays: make([]Described, len(manifest))}
		for i, entry := range manifest {
			found.Arrays[i] = Described{entry.Name, entry.Type, append([]int64{}, entry.Shape...)}
		}
		return nil
	})
	return found, err
}

// answerGrace is how long past a wait's timeout the servers have to say whether there is a newer version.
const answerGrace = 2 * firstPatience

// withNewest runs use on the newest version, and again on the newest whenever that fails for a reason that may pass.
func (r *Reader) withNewest(ctx context.Context, what string, newerThan int64, timeout time.Duration,
	use func(*pinned, versions.Manifest) error) error {
	if newerThan < 0 {
		return status.Errorf(status.Argument, "newer_than is %d, but versions count from 1; give 0 for any version", newerThan)
	}
	if timeout < 0 {
		timeout = r.Settings.Timeout
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	unanswered := time.AfterFunc(timeout+answerGrace, func() {
		cancel(status.Errorf(status.Timeout, "the job at %v has not said whether it has a version newer than %d", r.Settings.Rendezvous, newerThan))
	})
	defer unanswered.Stop()
	began, setbacks := time.Now(), setbacks{limit: r.Settings.Timeout}
	var absence error // is no failure of the attempt, whose connections are worth keeping
	err := r.Retry(ctx, what, func(attempt *Attempt) error {
		version := newPinned(attempt)
		for lost := int64(0); ; lost = version.Number {
			if err := version.await(newerThan, began.Add(timeout)); err != nil {
				return err
			}
			if version.Number <= newerThan {
				absence = errNoneNewer(version.Number, newerThan, timeout)
				return nil
			}
			unanswered.Stop()
			err := version.pin()
			if errors.Is(err, errGone) && version.Number != lost && !isFinal(setbacks.judge(err)) {
				continue // The connections are in order, and new ones would lose the next race too.
			}
			if err == nil {
				err = r.usePinned(version, use)
			}
			return setbacks.judge(err)
		}
	})
	if err != nil {
		return err
	}
	return absence
}

func errNoneNewer(newest, newerThan int64, timeout time.Duration) error {
	if newest == 0 {
		return status.Errorf(status.Timeout, "the job has published no version, after a wait of %v", timeout)
	}
	return status.Errorf(status.Timeout, "no version newer than %d appeared within %v; the newest is %d", newerThan, timeout, newest)
}

func (r *Reader) usePinned(version *pinned, use func(*pinned, versions.Manifest) error) error {
	manifest, err := r.manifestOf(version)
	if err == nil {
		err = use(version, manifest)
	}
	if err == nil {
		version.release()
	}
	return err
}

// mostWrongBlocks bounds the attempts of one call that end with errWrongBlock.
const mostWrongBlocks = 3

// setbacks ends a call that makes progress in every attempt and still gets nowhere.
type setbacks struct {
	limit       time.Duration
	firstGone   time.Time
	wrongBlocks int
}

func (s *setbacks) judge(err error) error {
	switch {
	case errors.Is(err, errGone) && s.firstGone.IsZero():
		s.firstGone = time.Now()
	case errors.Is(err, errGone) && time.Since(s.firstGone) > s.limit:
		return status.Errorf(status.Timeout, "for %v, each version was replaced before it had arrived, since other slow readers "+
			"hold all that the servers keep; publish less often, or give the readers faster links", s.limit)
	case errors.Is(err, errWrongBlock):
		s.wrongBlocks++
		if s.wrongBlocks == mostWrongBlocks {
			return status.Errorf(status.Argument, "%v, %d times; nothing may write the arrays during a fetch", err, mostWrongBlocks)
		}
	}
	return err
}

// knownManifest is the last that a reader got. It does not change.
type knownManifest struct {
	head    versions.Head
	encoded []byte
	parsed  versions.Manifest
}

// manifestOf gets a manifest as a fetch gets arrays, so one that is like the last costs only a delta.
func (r *Reader) manifestOf(version *pinned) (versions.Manifest, error) {
	last := r.manifest.Load()
	if last != nil && last.head == version.Head {
		return last.parsed, nil
	}
	next := &knownManifest{head: version.Head, encoded: make([]byte, version.ManifestBytes)}
	if last != nil {
		copy(next.encoded, last.encoded)
	}
	into := &destination{first: version.ArrayBlocks()}
	into.image.Append(next.encoded)
	err := newTransfer(version, into, new(atomic.Bool)).run()
	if err == nil {
		next.parsed, err = versions.ParseManifest(next.encoded)
	}
	if err != nil {
		return nil, err
	}
	r.manifest.Store(next)
	return next.parsed, nil
}
