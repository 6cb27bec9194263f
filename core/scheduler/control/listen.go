package control

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"

	"github.com/gradwire/gradwire/core/base/host"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/transport"
)

const loopback = "127.0.0.1"

// ErrTaken is wrapped by Serve's error when another process holds the rendezvous.
var ErrTaken = errors.New("another process holds it")

// notOursError is that of a rendezvous which is not an address of this host.
type notOursError struct{ error }

func (e notOursError) Unwrap() error { return e.error }

// inPod spots Kubernetes, where the name of a headless Service resolves only once its pod is ready, and where all of
// a host's addresses are just the pod's. Anywhere else, a name that does not resolve is a mistake.
func inPod() bool { return os.Getenv("KUBERNETES_SERVICE_HOST") != "" }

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
	if aliasOfLoopback(name) || unresolvedOwnName(name) {
		bound = ""
	}
	err := s.bind(bound, port)
	if _, unresolved := errors.AsType[*net.DNSError](err); unresolved && !inPod() {
		return status.Errorf(status.Config, "cannot start the scheduler at %v: %v; set GRADWIRE_RENDEZVOUS to a name that "+
			"this host can resolve, or to an address that is its own or is forwarded to it", s.Rendezvous, errors.Unwrap(err))
	}
	if _, notOurs := errors.AsType[notOursError](err); notOurs {
		s.forwarded = true
		err = s.bind("", port)
	}
	if err != nil {
		return err
	}
	s.Rendezvous.Address = net.JoinHostPort(name, portOf(s.listener().Address()))
	return nil
}

func (s *Service) bind(name, port string) error {
	listener, err := transport.Listen("tcp", net.JoinHostPort(name, port))
	_, unresolved := errors.AsType[*net.DNSError](err)
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return taken(s.Rendezvous)
	case s.Rendezvous.Address != "" && name != "" && !meansLoopback(name) && (unresolved || errors.Is(err, syscall.EADDRNOTAVAIL)):
		return notOursError{err}
	case err != nil:
		return status.Errorf(status.Config, "cannot start the scheduler at %v: %v; "+
			"set GRADWIRE_RENDEZVOUS to an address of the host that runs the scheduler", s.Rendezvous, err)
	}
	s.listeners = append(s.listeners, listener)
	return nil
}

// meansLoopback spots the names that nothing forwards here, whether or not this host can resolve or bind them.
func meansLoopback(name string) bool {
	return isLoopback(name) || strings.HasSuffix("."+strings.ToLower(strings.TrimSuffix(name, ".")), ".localhost")
}

// listener is the one that new members are sent to.
func (s *Service) listener() *transport.Listener { return s.listeners[len(s.listeners)-1] }

// address is where the other voters reach this one.
func (s *Service) address() string {
	if len(s.listeners) == 0 {
		return ""
	}
	return net.JoinHostPort(hostOf(s.listener().Address()), portOf(s.listener().Address()))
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

// unresolvedOwnName spots this host's name where only other hosts can resolve it, as in a pod that has just started.
func unresolvedOwnName(name string) bool {
	short, _, _ := strings.Cut(name, ".")
	if own, _, _ := strings.Cut(host.Name(), "."); !strings.EqualFold(short, own) {
		return false
	}
	_, err := net.LookupIP(name)
	return err != nil
}

func (s *Service) listenAndPublish() (err error) {
	if stillRunning(s.config) {
		return taken(s.Rendezvous)
	}
	bound, reachable := loopback, []string{loopback}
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
	if s.file, err = publish(s.Rendezvous, s.notice(reachable)); err != nil {
		s.listener().Close()
	}
	return err
}

func (s *Service) notice(reachable []string) notice {
	return notice{Job: s.gate.Job, Hosts: reachable, Port: portOf(s.listener().Address()), HostID: host.ID()}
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
