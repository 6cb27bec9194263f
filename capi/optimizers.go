package main

// #include "shim.h"
import "C"

import (
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// readChosenKeys returns nil for NULL, which means every key.
func readChosenKeys(first *C.gw_key, count C.size_t) ([]worker.Key, error) {
	if first == nil && count == 0 {
		return nil, nil
	}
	return readKeys(first, count)
}

func readSettings(first *C.gw_setting, count C.size_t) (map[string]float64, error) {
	given, err := arrayOf("settings", first, count)
	values := map[string]float64{}
	for i := 0; err == nil && i < int(count); i++ {
		setting := given.at(i)
		if setting.name == nil {
			return nil, null("a setting's name")
		}
		values[C.GoString(setting.name)] = float64(setting.value)
	}
	return values, err
}

//export go_set_optimizer
func go_set_optimizer(message *C.char, handle C.gw_store, class *C.char, given *C.gw_setting, settingCount C.size_t,
	firstKey *C.gw_key, count C.size_t) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		keys, err := readChosenKeys(firstKey, count)
		if err != nil {
			return err
		}
		values, err := readSettings(given, settingCount)
		var settings *optim.Settings
		if err == nil && class != nil {
			settings, err = optim.New(C.GoString(class), values)
		} else if err == nil && len(values) > 0 {
			err = status.Errorf(status.Argument, "there are settings, but optimizer is NULL")
		}
		if err != nil {
			return err
		}
		return store.SetOptimizer(settings, keys)
	})
}

//export go_set_learning_rate
func go_set_learning_rate(message *C.char, handle C.gw_store, rate C.double, firstKey *C.gw_key, count C.size_t) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		keys, err := readChosenKeys(firstKey, count)
		if err != nil {
			return err
		}
		return store.SetLearningRate(float64(rate), keys)
	})
}

//export go_get_optimizer
func go_get_optimizer(message *C.char, handle C.gw_store, given *C.gw_key, text *C.char, capacity C.size_t, length *C.size_t) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		var key *worker.Key
		if given != nil {
			keys, err := readKeys(given, 1)
			if err != nil {
				return err
			}
			key = &keys[0]
		}
		settings, err := store.Optimizer(key)
		if err != nil {
			return err
		}
		var described any
		if settings != nil {
			described = map[string]any{"class": settings.Class(), "settings": settings.Values()}
		}
		return putJSON(described, text, capacity, length)
	})
}
