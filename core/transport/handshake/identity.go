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

// newIdentity gives the TLS settings of every process of a job, for either end. All hold one key, and trust that alone.
// The certificate only carries the key, so its names and dates, and the hosts' clocks, do not matter.
func newIdentity(token string, job JobID) (*tls.Config, error) {
	seed, err := hkdf.Key(sha256.New, []byte(token), job[:], "gradwire identity", ed25519.SeedSize)
	if err != nil {
		return nil, err
	}
	private := ed25519.NewKeyFromSeed(seed)
	public := private.Public().(ed25519.PublicKey)
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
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
			if len(state.PeerCertificates) != 1 || !public.Equal(state.PeerCertificates[0].PublicKey) {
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
