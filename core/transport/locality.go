package transport

import "net"

// Under GRADWIRE_ENCRYPTION=auto a connection is plain only if no packet of it leaves the host. A host ID cannot show that,
// since clones of a virtual machine share theirs, and one end's addresses cannot, since a tunnel or a proxy looks local.
// So the two ends compare what they see of the connection, inside its TLS.

// Ports are a connection's, or zero if it may leave the host.
type Ports struct{ Dialer, Listener uint16 }

// DialerPorts is the dialer's view of a connection whose packets its kernel delivers to itself.
func (s *Socket) DialerPorts() Ports {
	near, isTCP := s.LocalAddr().(*net.TCPAddr)
	far, _ := s.RemoteAddr().(*net.TCPAddr)
	if !isTCP || far == nil || !near.IP.Equal(far.IP) && !far.IP.IsLoopback() {
		return Ports{}
	}
	return Ports{uint16(near.Port), uint16(far.Port)}
}

// IsDirect is the listener's check of the dialer's view. A tunnel has a connection of its own at each end, with other ports.
func (s *Socket) IsDirect(dialerSees Ports) bool {
	own := s.DialerPorts()
	return own != Ports{} && dialerSees == Ports{own.Listener, own.Dialer}
}
