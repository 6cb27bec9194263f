package checkpoint

import (
	"context"
	"errors"
	"io/fs"

	"github.com/gradwire/gradwire/core/base/status"
)

// unusable blames one file of a checkpoint that is being read.
func unusable(path string, cause error) error {
	return status.Errorf(status.Argument, "cannot load the checkpoint file %q: %v", path, withoutPath(cause))
}

// unwritable reports a failure before the commit.
func unwritable(path string, cause error) error {
	return status.Errorf(status.Resource,
		"cannot save the checkpoint: writing %q: %v; any earlier checkpoint there is unchanged", path, withoutPath(cause))
}

type progressKey struct{}

// WithProgress has Open and a Draft call progressed between any two reads or writes, on their caller's goroutine.
func WithProgress(ctx context.Context, progressed func()) context.Context {
	return context.WithValue(ctx, progressKey{}, progressed)
}

// interrupted reports progress, and is nil while ctx is live. It keeps a cause that has a status of its own.
func interrupted(ctx context.Context) error {
	if progressed, found := ctx.Value(progressKey{}).(func()); found {
		progressed()
	}
	switch cause := context.Cause(ctx); {
	case errors.Is(cause, context.DeadlineExceeded):
		return status.Errorf(status.Timeout, "the checkpoint ran out of time")
	case errors.Is(cause, context.Canceled):
		return status.Errorf(status.Cancelled, "the checkpoint was cancelled")
	default:
		return cause
	}
}

// withoutPath keeps a message from naming its file twice.
func withoutPath(err error) error {
	if failed, ok := errors.AsType[*fs.PathError](err); ok {
		return failed.Err
	}
	return err
}
