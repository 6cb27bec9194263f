package handshake

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/sha256"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/transport"
)

// A job's token gives two more keys: one that its readers prove, and one that its processes prove to readers. A readers'
// token holds the first, and the public half of the second. So it can pose neither as a member nor as a server.

const (
	readerMagic       = "GRADREAD"
	readerTokenPrefix = "gradwire-reader-"
)

// ErrReader is Admit's error for a reader's connection, which has gone to the gate's Readers.
var ErrReader = errors.New("it is a reader")

var errOtherReaderToken = status.Errorf(status.Auth, "it does not take this token; set GRADWIRE_TOKEN to what `gradwire token` prints for that job")

type readerKeys struct {
	reader       ed25519.PrivateKey
	serverPublic ed25519.PublicKey
	server       ed25519.PrivateKey // nil if they come from a readers' token
}

// IsReaderToken tells a readers' token from a job's.
func IsReaderToken(token string) bool { return strings.HasPrefix(token, readerTokenPrefix) }

// ReaderToken gives the token that can only read the jobs of a token. Its own readers' token is itself.
func ReaderToken(token string) (string, error) {
	keys, err := newReaderKeys(token)
	if err != nil {
		return "", err
	}
	return readerTokenPrefix + base64.RawURLEncoding.EncodeToString(append(keys.reader.Seed(), keys.serverPublic...)), nil
}

func newReaderKeys(token string) (readerKeys, error) {
	if encoded, forReaders := strings.CutPrefix(strings.TrimSpace(token), readerTokenPrefix); forReaders {
		both, err := base64.RawURLEncoding.DecodeString(encoded)
		if err != nil || len(both) != ed25519.SeedSize+ed25519.PublicKeySize {
			return readerKeys{}, status.Errorf(status.Auth, "the readers' token is cut short or changed; copy all that `gradwire token` prints")
		}
		return readerKeys{reader: ed25519.NewKeyFromSeed(both[:ed25519.SeedSize]), serverPublic: both[ed25519.SeedSize:]}, nil
	}
	seeds, err := hkdf.Key(sha256.New, []byte(token), nil, "gradwire readers", 2*ed25519.SeedSize)
	if err != nil {
		return readerKeys{}, err
	}
	server := ed25519.NewKeyFromSeed(seeds[ed25519.SeedSize:])
	return readerKeys{ed25519.NewKeyFromSeed(seeds[:ed25519.SeedSize]), server.Public().(ed25519.PublicKey), server}, nil
}

func (k readerKeys) readerPublic() ed25519.PublicKey { return k.reader.Public().(ed25519.PublicKey) }

// newHostIdentity is what a listener shows to readers. One that has only their token is another reader.
func newHostIdentity(token string) (*tls.Config, error) {
	keys, err := newReaderKeys(token)
	if err != nil {
		return nil, err
	}
	if keys.server == nil {
		return identityOf(keys.reader, keys.readerPublic())
	}
	return identityOf(keys.server, keys.readerPublic())
}

// Host says what a reader expects to have dialed.
type Host int

// The kinds of Host.
const (
	JobHost    Host = iota // a process that has the job's token
	ReaderHost             // another reader
)

// Reader opens a reader's connections. It is safe for concurrent use.
type Reader struct{ identities [2]*tls.Config }

// NewReader takes a job's token or its readers'.
func NewReader(token string) (*Reader, error) {
	keys, err := newReaderKeys(token)
	if err != nil {
		return nil, err
	}
	r := new(Reader)
	for host, peer := range []ed25519.PublicKey{JobHost: keys.serverPublic, ReaderHost: keys.readerPublic()} {
		if r.identities[host], err = identityOf(keys.reader, peer); err != nil {
			return nil, err
		}
	}
	return r, nil
}

// Dial is the package's Dial for a reader.
func (r *Reader) Dial(socket *transport.Socket, host Host, expected JobID) (JobID, error) {
	job, err := greet(socket, readerMagic, expected)
	if err == nil {
		err = secure(socket, dialer, r.identities[host])
	}
	if errors.Is(err, errOtherToken) {
		err = errOtherReaderToken
	}
	return job, err
}
