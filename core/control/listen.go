package control

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"syscall"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/host"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/transport"
)

// ErrTaken is wrapped by Serve's error when another process holds the rendezvous.
var ErrTaken = errors.New("another process holds it")

type takenError struct{ error }

func (e takenError) Unwrap() []error { return []error{e.error, ErrTaken} }

func taken(rendezvous config.Rendezvous) error {
	return takenError{status.Errorf(status.Config, "cannot start the scheduler at %v: the address is already in use, "+
		"by another program or job; end that, or choose another with GRADWIRE_RENDEZVOUS", rendezvous)}
}

func (s *Service) listen() error {
	if s.Rendezvous.File != "" {
		return s.listenAndPublish()
	}
	name, port, _ := net.SplitHostPort(s.Rendezvous.Address)
	bound := name
	if aliasOfLoopback(name) {
		bound = ""
	}
	if err := s.bind(bound, port); err != nil {
		return err
	}
	s.Rendezvous.Address = net.JoinHostPort(name, portOf(s.listener.Address()))
	return nil
}

func (s *Service) bind(name, port string) (err error) {
	s.listener, err = transport.Listen("tcp", net.JoinHostPort(name, port))
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return taken(s.Rendezvous)
	case err != nil:
		return status.Errorf(status.Config, "cannot start the scheduler at %v: %v; "+
			"set GRADWIRE_RENDEZVOUS to an address of the host that runs the scheduler", s.Rendezvous, err)
	}
	return nil
}

// aliasOfLoopback spots a host name that its own host resolves to loopback, as Debian's 127.0.1.1.
// Other hosts resolve it to a real address, so a node that meets one listens on all.
func aliasOfLoopback(name string) bool {
	if _, err := netip.ParseAddr(name); err == nil || strings.EqualFold(name, "localhost") {
		return false
	}
	addresses, _ := net.LookupIP(name)
	return len(addresses) > 0 && addresses[0].IsLoopback()
}

func (s *Service) listenAndPublish() error {
	bound, reachable := "127.0.0.1", []string{"127.0.0.1"}
	switch {
	case s.config.Interface != "":
		address, err := host.InterfaceAddress(s.config.Interface)
		if err != nil {
			return err
		}
		bound, reachable = address, []string{address}
	case s.config.SpansHosts || host.OnNetworkFileSystem(s.Rendezvous.File):
		if outward := host.OutwardAddresses(); len(outward) > 0 {
			bound, reachable = "", outward
		}
	}
	if err := s.bind(bound, "0"); err != nil {
		return err
	}
	notice := notice{Job: s.gate.Job, Hosts: reachable, Port: portOf(s.listener.Address()), HostID: host.ID()}
	withdraw, err := publish(s.Rendezvous, notice)
	if err != nil {
		s.listener.Close()
		return err
	}
	s.withdraw = withdraw
	return nil
}

// hostOf is empty for the address of a listener on all of a host's addresses.
func hostOf(address net.Addr) string {
	ip := address.(*net.TCPAddr).AddrPort().Addr().Unmap()
	if ip.IsUnspecified() {
		return ""
	}
	return ip.String()
}

func portOf(address net.Addr) string {
	_, port, _ := net.SplitHostPort(address.String())
	return port
}
