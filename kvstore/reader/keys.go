package reader

import (
	"context"
	"errors"
	"sync"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/reads"
)

// Calls name a key as protocol.Layout does.

// mostLayouts bounds those that a reader remembers.
const mostLayouts = 1 << 16

// layouts are those that were looked up with one set of routes. It is safe for concurrent use.
type layouts struct {
	mutex  sync.Mutex
	byName map[string]*protocol.Layout
}

// fill sets the layouts that are known, and returns the positions of the others.
func (l *layouts) fill(found []*protocol.Layout, names []string) (missing []int) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	for i, name := range names {
		if found[i] = l.byName[name]; found[i] == nil {
			missing = append(missing, i)
		}
	}
	return missing
}

func (l *layouts) add(layout *protocol.Layout) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.byName == nil || len(l.byName) >= mostLayouts {
		l.byName = map[string]*protocol.Layout{}
	}
	l.byName[layout.Name] = layout
}

// lookup fails for a key that the store lacks.
func (c *keyCall) lookup(names []string) ([]*protocol.Layout, error) {
	found := make([]*protocol.Layout, len(names))
	for missing := c.Routes.layouts.fill(found, names); len(missing) > 0; {
		request := reads.Lookup{At: c.directory().At}
		for i, bytes := 0, 0; i < len(missing); i++ {
			bytes += len(names[missing[i]]) + reads.NameOverhead
			if i > 0 && bytes > reads.MostListedBytes {
				break
			}
			request.Names = append(request.Names, names[missing[i]])
		}
		data, err := c.askDirectory(request, nil)
		if err != nil {
			return nil, err
		}
		given, err := reads.ReadLayouts(data)
		if err != nil || len(given) == 0 || len(given) > len(request.Names) {
			return nil, wire.Malformed("the store's directory did not give the layouts that it was asked for")
		}
		for i, layout := range given {
			if err := c.checkLayout(request.Names[i], layout); err != nil {
				return nil, err
			}
			found[missing[i]] = layout
			c.Routes.layouts.add(layout)
		}
		missing = missing[len(given):]
	}
	return found, nil
}

func (c *keyCall) checkLayout(name string, layout *protocol.Layout) error {
	if layout == nil {
		return status.Errorf(status.Argument, "key %s is unknown in store %d; the job must init it first, and keys() lists those that it has",
			name, c.reader.finder.Customer)
	}
	for _, part := range layout.Parts {
		if layout.Name != name || part.Partition >= len(c.Routes.Partitions) {
			return wire.Malformed("the layout of key %s does not fit its store", name)
		}
	}
	return nil
}

var errRecheck = errors.New("the store's keys may have changed")

// retryOnKeys is Retry for a call on keys. Each attempt starts from the beginning, so a call never mixes two epochs.
func (r *Reader) retryOnKeys(ctx context.Context, what string, try func(*keyCall) error) error {
	rechecked, furthest := false, 0
	return r.Retry(ctx, what, func(attempt *Attempt) error {
		call := &keyCall{Attempt: attempt}
		err := try(call)
		if call.replies > furthest {
			furthest = call.replies
			attempt.Progressed()
		}
		// A checkpoint that is being served may have been replaced by one with other keys or shapes.
		if err != nil && status.CodeOf(err) == status.Argument && !rechecked {
			rechecked = true
			return errRecheck
		}
		return err
	})
}

// Keys lists the names of the store's keys and tables, in no particular order.
func (r *Reader) Keys(ctx context.Context) (names []string, err error) {
	err = r.retryOnKeys(ctx, "listing the keys", func(c *keyCall) error {
		names = nil
		for cursor := 0; ; {
			var page reads.Listed
			if _, err := c.askDirectory(reads.ListKeys{At: c.directory().At, Cursor: cursor}, &page); err != nil {
				return err
			}
			names = append(names, page.Names...)
			if cursor = page.Next; cursor == 0 {
				return nil
			}
		}
	})
	return names, err
}

// KeyInfo gives a key's type and shape. A table's is that of protocol.TableForm.
func (r *Reader) KeyInfo(ctx context.Context, name string) (spec tensor.Spec, err error) {
	err = r.retryOnKeys(ctx, "looking up a key", func(c *keyCall) error {
		found, err := c.lookup([]string{name})
		if err == nil {
			spec = found[0].Spec
		}
		return err
	})
	return spec, err
}
