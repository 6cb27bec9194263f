// Package status gives every failure a code that survives the wire and the C ABI.
package status

import (
	"errors"
	"fmt"
)

// Code says who must act on a failure. The values are those of gradwire.h.
type Code int32

// The codes. gradwire.h describes each.
const (
	OK Code = iota
	Pending
	Argument
	Fork
	Cancelled
	Mismatch
	Config
	Auth
	Resource
	PeerLost
	Timeout
	Internal
)

// Error is a failure with its code. It is plain data, so that it can be sent to a peer.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return e.Message }

// Errorf makes an Error.
func Errorf(code Code, format string, arguments ...any) error {
	return &Error{Code: code, Message: fmt.Sprintf(format, arguments...)}
}

// CodeOf returns OK for nil, and Internal for an error that has no code.
func CodeOf(err error) Code {
	if err == nil {
		return OK
	}
	if coded, ok := errors.AsType[*Error](err); ok {
		return coded.Code
	}
	return Internal
}

// From flattens err, with any context wrapped around it, for sending. It keeps nil.
func From(err error) *Error {
	if err == nil {
		return nil
	}
	return &Error{Code: CodeOf(err), Message: err.Error()}
}

// Err undoes From. A nil *Error must not be stored in an error directly.
func (e *Error) Err() error {
	if e == nil {
		return nil
	}
	return e
}
