package main

// #include "shim.h"
import "C"

import "github.com/gradwire/gradwire/core/observe/survey"

//export go_survey
func go_survey(message *C.char, given *C.gw_options, text *C.char, capacity C.size_t, length *C.size_t) C.gw_status {
	return guard(message, func() error {
		options, err := readOptions(given)
		if err != nil {
			return err
		}
		guardedProcess()
		taken, err := survey.Take(options.Arguments, getenv)
		if err != nil {
			return err
		}
		return putJSON(taken, text, capacity, length)
	})
}

//export go_locate
func go_locate(message *C.char, given *C.gw_options, text *C.char, capacity C.size_t, length *C.size_t) C.gw_status {
	return guard(message, func() error {
		options, err := readOptions(given)
		if err != nil {
			return err
		}
		found, err := survey.Locate(options.Arguments, getenv)
		if err != nil {
			return err
		}
		return putJSON(found, text, capacity, length)
	})
}
