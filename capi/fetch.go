package main

// #include "shim.h"
import "C"

import (
	"context"
	"math"
	"time"

	"github.com/gradwire/gradwire/kvstore/reader"
)

// versionWait reads a timeout for which negative means the reader's own, so that infinity must become a long time.
func versionWait(seconds C.double) (time.Duration, error) {
	return duration(min(seconds, math.MaxInt32))
}

//export go_reader_fetch
func go_reader_fetch(message *C.char, handle C.gw_reader, count C.size_t, given *C.gw_array, newerThan C.int64_t, seconds C.double,
	version *C.int64_t, request *C.gw_request) C.gw_status {
	return withHandle(message, readers, handle, func(open *reader.Reader) error {
		arrays, err := readArrays(given, count)
		if err != nil {
			return err
		}
		timeout, err := versionWait(seconds)
		if err != nil {
			return err
		}
		if version == nil {
			return null("version")
		}
		// The call is entered here, so that a close waits for all that touches the caller's memory.
		_, leave, err := open.Enter(context.Background())
		if err != nil {
			return err
		}
		return handCall(request, func(ctx context.Context) error {
			defer leave()
			number, err := open.Fetch(ctx, arrays, int64(newerThan), timeout)
			if number != 0 {
				*version = C.int64_t(number)
			}
			return err
		})
	})
}

//export go_reader_describe
func go_reader_describe(message *C.char, handle C.gw_reader, newerThan C.int64_t, seconds C.double,
	text *C.char, capacity C.size_t, length *C.size_t) C.gw_status {
	return withHandle(message, readers, handle, func(open *reader.Reader) error {
		timeout, err := versionWait(seconds)
		if err != nil {
			return err
		}
		found, err := open.Describe(context.Background(), int64(newerThan), timeout)
		if err != nil {
			return err
		}
		return putJSON(found, text, capacity, length)
	})
}
