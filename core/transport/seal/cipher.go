// Package seal encrypts and authenticates bulk data with AES-128-GCM, under secrets that a TLS session exported.
//
// Invariants:
//   - A secret serves one direction of one connection, and one Cipher at each end.
//   - A nonce is the count of the messages before it, so none repeats, and a message that is dropped, repeated or
//     moved fails to open.
//   - No byte of a message is acted on, its length included, before it has been opened.
package seal

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/binary"
	"errors"
)

// TagBytes is what sealing adds to a message.
const TagBytes = 16

const (
	keyBytes   = 16
	nonceBytes = 12
	// bytesPerKey is a sixteenth of what TLS 1.3 allows one AES-GCM key. A fast link passes it in seconds.
	bytesPerKey = 1 << 34
)

// ErrAltered ends a connection whose bytes are not those that its peer sent.
var ErrAltered = errors.New("encrypted data was altered on its way; check the network between the two hosts")

// Secret is what a direction's keys are derived from.
type Secret [32]byte

// Secrets are one end's. The other end has them the other way round.
type Secrets struct{ Send, Receive Secret }

// Cipher seals the messages of one direction, or opens them, in order. It is not safe for concurrent use.
type Cipher struct {
	next      Secret // gives the key after this one
	gcm       cipher.AEAD
	iv, nonce [nonceBytes]byte
	messages  uint64
	bytesLeft int64 // until the key changes, which both ends count alike
}

// NewCipher must be given each secret only once at each end.
func NewCipher(secret Secret) *Cipher { return &Cipher{next: secret} }

// rekey steps the secret forward as TLS's KeyUpdate does. Its calls fail only for sizes other than these.
func (c *Cipher) rekey() {
	derived, err := hkdf.Expand(sha256.New, c.next[:], "gradwire traffic key", keyBytes+nonceBytes+len(c.next))
	if err != nil {
		panic(err)
	}
	block, err := aes.NewCipher(derived[:keyBytes])
	if err == nil {
		c.gcm, err = cipher.NewGCM(block)
	}
	if err != nil {
		panic(err)
	}
	c.iv = [nonceBytes]byte(derived[keyBytes:])
	c.next = Secret(derived[keyBytes+nonceBytes:])
	c.bytesLeft = bytesPerKey
}

// advance sets the key and the nonce for the next message.
func (c *Cipher) advance(plainBytes int) {
	if c.bytesLeft <= 0 {
		c.rekey()
	}
	c.bytesLeft -= int64(plainBytes + TagBytes)
	c.nonce = c.iv
	binary.BigEndian.PutUint64(c.nonce[4:], binary.BigEndian.Uint64(c.iv[4:])^c.messages)
	c.messages++
}

// Seal writes the message to the front of out, and returns its sealed size.
// The two must begin at the same byte, or not overlap.
func (c *Cipher) Seal(out, plain []byte) int {
	out = out[:len(plain)+TagBytes]
	c.advance(len(plain))
	return len(c.gcm.Seal(out[:0], c.nonce[:], plain, nil))
}

// Open undoes Seal. After an error, nothing of the message is in out.
func (c *Cipher) Open(out, sealed []byte) error {
	out = out[:len(sealed)-TagBytes]
	c.advance(len(out))
	if _, err := c.gcm.Open(out[:0], c.nonce[:], sealed, nil); err != nil {
		return ErrAltered
	}
	return nil
}
