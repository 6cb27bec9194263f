package handshake

import (
	"crypto/ecdh"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/hex"

	"github.com/gradwire/gradwire/core/base/status"
)

// Processes that have no token in common yet agree on a key with X25519. Every key here is 32 bytes, in hexadecimal.

func privateKey(text string) (*ecdh.PrivateKey, error) {
	bytes, badText := hex.DecodeString(text)
	key, badSize := ecdh.X25519().NewPrivateKey(bytes)
	if badText != nil || badSize != nil {
		return nil, status.Errorf(status.Argument, "the private key is not 64 hexadecimal digits")
	}
	return key, nil
}

// PublicKey may be shown to anyone.
func PublicKey(private string) (string, error) {
	own, err := privateKey(private)
	if err != nil {
		return "", err
	}
	return hex.EncodeToString(own.PublicKey().Bytes()), nil
}

// SharedKey is the same for two processes that each have the other's public key.
func SharedKey(private, peerPublic string) (string, error) {
	own, err := privateKey(private)
	if err != nil {
		return "", err
	}
	bytes, badText := hex.DecodeString(peerPublic)
	peer, badSize := ecdh.X25519().NewPublicKey(bytes)
	if badText != nil || badSize != nil {
		return "", status.Errorf(status.Argument, "the peer's public key is not 64 hexadecimal digits")
	}
	point, err := own.ECDH(peer)
	if err != nil {
		return "", status.Errorf(status.Argument, "the peer's public key is not valid: %v", err)
	}
	shared, err := hkdf.Key(sha256.New, point, nil, "gradwire shared key", sha256.Size)
	return hex.EncodeToString(shared), err
}
