package mesh

import (
	"context"
	"errors"
	"log/slog"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/rdma"
)

var errNotOffered = errors.New("the peer does not offer RDMA; run gradwire doctor on its host, and check its GRADWIRE_TRANSPORT")

func (m *Mesh) rdmaOptions() rdma.Options {
	return rdma.Options{Device: m.config.RDMADevice, PeerTimeout: m.config.PeerTimeout,
		InterfaceChosen: m.config.Interface != "",
		Avoided: func(cause error) {
			m.rdmaAvoidance.Do(func() { m.log.Warn("an RDMA port is left out of a link", "cause", cause) })
		},
		Sealed: m.config.Encryption != config.EncryptNothing} // even within a host, two cards may talk through a switch
}

func rdmaRequired(cause error) error {
	return status.Errorf(status.Config, "GRADWIRE_TRANSPORT=rdma cannot be used: %v", cause)
}

// offerRDMA opens no device unless RDMA is required, since the job may turn out to be on one host.
func (m *Mesh) offerRDMA() error {
	switch m.config.Transport {
	case config.RDMA:
		if err := rdma.Try(m.rdmaOptions()); err != nil {
			return rdmaRequired(err)
		}
		m.Contact.RDMA = true
	case config.Auto:
		m.rdmaReport = rdma.Inspect(m.config.RDMADevice)
		m.Contact.RDMA = m.rdmaReport.Usable
	}
	return nil
}

// upgrade turns a link's first TCP connection into an RDMA link, at both ends.
// If it returns neither a link nor an error, the caller keeps socket and uses TCP.
func (m *Mesh) upgrade(r *remote, socket *transport.Socket) (transport.Link, error) {
	cause := errNotOffered
	switch {
	case m.config.Transport == config.TCP:
		return nil, nil
	case !m.Contact.RDMA:
		cause = errors.New(m.rdmaReport.Reason)
	case r.contact.RDMA:
		defer context.AfterFunc(r.ctx, func() { _ = socket.Close() })()
		link, err := rdma.Connect(socket, m.rdmaOptions())
		if _, declined := errors.AsType[*rdma.UnavailableError](err); !declined {
			return link, err
		}
		cause = err
	}
	if m.config.Transport == config.RDMA {
		_ = socket.Close()
		return nil, rdmaRequired(cause)
	}
	m.rdmaFallback.Do(func() {
		level := slog.LevelInfo // most hosts have no RDMA hardware, and their users expect none
		if len(m.rdmaReport.Devices) > 0 || m.config.RDMADevice != "" {
			level = slog.LevelWarn
		}
		m.log.Log(m.ctx, level, "using TCP instead of RDMA", "peer", m.roster.Name(r.id), "cause", cause)
	})
	return nil, nil
}
