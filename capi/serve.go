package main

// #include "shim.h"
import "C"

import (
	"context"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/kvstore/serve"
)

//export go_serve
func go_serve(message, checkpoint *C.char, given *C.gw_options, request *C.gw_request) C.gw_status {
	return guard(message, func() error {
		if checkpoint == nil {
			return null("checkpoint")
		}
		options, err := readOptions(given)
		if err != nil {
			return err
		}
		settings, err := config.ResolveServing(options.Arguments, getenv)
		if err != nil {
			return err
		}
		guardedProcess()
		directory := C.GoString(checkpoint)
		return handCall(request, func(ctx context.Context) error { return serve.Run(ctx, directory, settings) })
	})
}
