package main

// #include "shim.h"
import "C"

import (
	"math"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/kvstore/worker"
)

var stores = newTable[*worker.Store]("store")

func withStore(message *C.char, handle C.gw_store, body func(*worker.Store) error) C.gw_status {
	return withHandle(message, stores, handle, body)
}

// withKey is withStore for an export that takes one key.
func withKey(message *C.char, handle C.gw_store, given *C.gw_key, body func(*worker.Store, worker.Key) error) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		keys, err := readKeys(given, 1)
		if err != nil {
			return err
		}
		return body(store, keys[0])
	})
}

// getenv asks C, since Go's copy of the environment misses what the host process sets after loading.
func getenv(name string) string {
	terminated := append([]byte(name), 0)
	return C.GoString(C.getenv((*C.char)(unsafe.Pointer(&terminated[0]))))
}

func readOptions(given *C.gw_options) (options worker.Options, err error) {
	const unset = config.Unset
	options = worker.Options{Getenv: getenv, CustomerID: unset, Staleness: unset, Elastic: unset}
	if given == nil {
		options.Arguments = config.Arguments{Rank: unset, NumWorkers: unset, NumServers: unset, TimeoutSeconds: unset}
		return options, nil
	}
	if _, err = arrayOfKnown("options", given, 1, unsafe.Offsetof(given.reserved)); err != nil {
		return options, err
	}
	if given.elastic != unset {
		options.Elastic = int(min(1, uint32(given.elastic)))
	}
	options.Arguments = config.Arguments{
		Rank: int(given.rank), NumWorkers: int(given.num_workers), NumServers: int(given.num_servers),
		Rendezvous: C.GoString(given.rendezvous), Token: C.GoString(given.token),
		TimeoutSeconds: float64(given.timeout), Private: given.private_job != 0,
	}
	options.CustomerID = int64(given.customer_id)
	options.Name = C.GoString(given.group_name)
	options.Deterministic = given.deterministic != 0
	options.Staleness = int(given.staleness)
	switch {
	case given.group_name != nil && options.Name == "":
		return options, status.Errorf(status.Argument, "group_name is empty")
	case given.num_ranks > config.MaxNodes || given.ranks != nil && given.num_ranks == 0:
		return options, status.Errorf(status.Argument, "ranks must list from 1 to %d members", config.MaxNodes)
	case given.num_ranks > 0 && given.ranks == nil:
		return options, null("ranks")
	}
	for _, rank := range unsafe.Slice(given.ranks, given.num_ranks) {
		options.Ranks = append(options.Ranks, int(rank))
	}
	if given.parent != 0 {
		options.Parent, err = stores.get(uint64(given.parent))
	}
	return options, err
}

//export go_store_open
func go_store_open(message, storeType *C.char, given *C.gw_options, handle *C.gw_store, request *C.gw_request) C.gw_status {
	return guard(message, func() error {
		if err := put("store", handle, 0); err != nil {
			return err
		}
		if storeType == nil {
			return null("type")
		}
		options, err := readOptions(given)
		if err != nil {
			return err
		}
		options.Type = C.GoString(storeType)
		store, err := worker.Open(guardedProcess(), options)
		if err != nil {
			return err
		}
		if err := hand(&store.Opened, request); err != nil {
			_ = hand(store.Close(), nil)
			return err
		}
		*handle = C.gw_store(stores.add(store))
		return nil
	})
}

//export go_store_close
func go_store_close(message *C.char, handle C.gw_store) C.gw_status {
	return guard(message, func() error {
		store, err := stores.remove(uint64(handle))
		if err != nil {
			return err
		}
		return hand(store.Close(), nil)
	})
}

//export go_store_leave
func go_store_leave(message *C.char, handle C.gw_store, request *C.gw_request) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error { return hand(store.Close(), request) })
}

//export go_store_abort
func go_store_abort(message *C.char, handle C.gw_store, reason *C.char) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		if reason == nil {
			return null("reason")
		}
		store.Abort(C.GoString(reason))
		return nil
	})
}

//export go_set_timeout
func go_set_timeout(message *C.char, handle C.gw_store, seconds C.double) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		if !(seconds > 0) {
			return status.Errorf(status.Argument, "the timeout is %v; use a number of seconds above 0", seconds)
		}
		timeout, err := duration(min(seconds, math.MaxInt32))
		if err == nil {
			store.SetTimeout(timeout)
		}
		return err
	})
}

//export go_get_timeout
func go_get_timeout(message *C.char, handle C.gw_store, seconds *C.double) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		return put("timeout", seconds, C.double(store.Timeout().Seconds()))
	})
}

//export go_rank
func go_rank(message *C.char, handle C.gw_store, rank *C.int32_t) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		position, err := store.Position()
		if err != nil {
			return err
		}
		return put("rank", rank, C.int32_t(position))
	})
}

//export go_num_workers
func go_num_workers(message *C.char, handle C.gw_store, count *C.int32_t) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		return put("count", count, C.int32_t(len(store.Members)))
	})
}

//export go_num_servers
func go_num_servers(message *C.char, handle C.gw_store, count *C.int32_t) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		return put("count", count, C.int32_t(store.Node.Config.NumServers))
	})
}

//export go_customer_id
func go_customer_id(message *C.char, handle C.gw_store, id *C.int64_t) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error { return put("customer_id", id, C.int64_t(store.ID)) })
}

//export go_store_rendezvous
func go_store_rendezvous(message *C.char, handle C.gw_store, text *C.char, capacity C.size_t, length *C.size_t) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		return putText(store.Node.Rendezvous().String(), text, capacity, length)
	})
}

//export go_join
func go_join(message *C.char, handle C.gw_store, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, (*worker.Store).Join)
}

//export go_membership
func go_membership(message *C.char, handle C.gw_store, text *C.char, capacity C.size_t, length *C.size_t) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		view, err := store.Membership()
		if err != nil {
			return err
		}
		return putJSON(view, text, capacity, length)
	})
}

//export go_stats
func go_stats(message *C.char, handle C.gw_store, text *C.char, capacity C.size_t, length *C.size_t) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error { return putJSON(store.Stats(), text, capacity, length) })
}
