package handshake

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"math/big"

	"github.com/gradwire/gradwire/core/base/status"
)

var errOtherToken = status.Errorf(status.Auth, "it has a different token; give every process of the job the same GRADWIRE_TOKEN")

// CheckJobToken fails for a token with which no process may join or start a job.
func CheckJobToken(token string) error {
	switch {
	case token == "":
		return status.Errorf(status.Config, "this process has no token, and cannot use the token file; set GRADWIRE_TOKEN")
	case IsReaderToken(token):
		return status.Errorf(status.Auth, "this process has a readers' token, which can only read; use gradwire.connect, or set GRADWIRE_TOKEN to the job's own")
	}
	return nil
}

// newIdentity gives the TLS settings of every process of a job, for either end. All hold one key, and trust that alone.
func newIdentity(token string, job JobID) (*tls.Config, error) {
	if IsReaderToken(token) {
		return nil, CheckJobToken(token)
	}
	seed, err := hkdf.Key(sha256.New, []byte(token), job[:], "gradwire identity", ed25519.SeedSize)
	if err != nil {
		return nil, err
	}
	private := ed25519.NewKeyFromSeed(seed)
	return identityOf(private, private.Public().(ed25519.PublicKey))
}

// identityOf proves one key, and trusts one. A certificate only carries a key, so its names and dates, and the hosts'
// clocks, do not matter.
func identityOf(private ed25519.PrivateKey, peer ed25519.PublicKey) (*tls.Config, error) {
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, private.Public(), private)
	if err != nil {
		return nil, err
	}
	return &tls.Config{
		MinVersion:   tls.VersionTLS13,
		Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: private}},
		// TLS checks that the peer holds the key of its certificate. VerifyConnection takes the place of an authority.
		ClientAuth:         tls.RequireAnyClientCert,
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if len(state.PeerCertificates) != 1 || !peer.Equal(state.PeerCertificates[0].PublicKey) {
				return errOtherToken
			}
			return nil
		},
		// A large job opens thousands of connections at once, and this is the cheapest exchange.
		CurvePreferences: []tls.CurveID{tls.X25519},
		// Every connection gets keys of its own, and nothing follows the handshake unasked.
		SessionTicketsDisabled: true,
	}, nil
}
