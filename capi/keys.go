package main

// #include "shim.h"
import "C"

import "github.com/gradwire/gradwire/core/transport/handshake"

//export go_key_exchange
func go_key_exchange(message, privateKey, peerKey, text *C.char, capacity C.size_t, length *C.size_t) C.gw_status {
	return guard(message, func() (err error) {
		var key string
		switch {
		case privateKey == nil:
			return null("private_key")
		case peerKey == nil:
			key, err = handshake.PublicKey(C.GoString(privateKey))
		default:
			key, err = handshake.SharedKey(C.GoString(privateKey), C.GoString(peerKey))
		}
		if err != nil {
			return err
		}
		return putText(key, text, capacity, length)
	})
}
