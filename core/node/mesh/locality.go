package mesh

import (
	"net"

	"github.com/gradwire/gradwire/core/transport"
)

// Under GRADWIRE_ENCRYPTION=auto a TCP link is plain only if no packet of it leaves the host. A host ID cannot show that,
// since clones of a virtual machine share theirs, and one end's addresses cannot, since a tunnel or a proxy looks local.
// So the two ends compare what they see of the connection, inside its TLS.

// ports are a connection's, or zero if it may leave the host.
type ports struct{ Dialer, Listener uint16 }

// localPorts is one end's view of a connection whose packets its kernel delivers to itself.
func localPorts(socket *transport.Socket, dialed bool) ports {
	near, isTCP := socket.LocalAddr().(*net.TCPAddr)
	far, _ := socket.RemoteAddr().(*net.TCPAddr)
	switch {
	case !isTCP || far == nil || !near.IP.Equal(far.IP) && !far.IP.IsLoopback():
		return ports{}
	case dialed:
		return ports{uint16(near.Port), uint16(far.Port)}
	}
	return ports{uint16(far.Port), uint16(near.Port)}
}

// staysInHost is the listener's decision. A tunnel has a connection of its own at each end, with other ports.
func (m *Mesh) staysInHost(r *remote, socket *transport.Socket, dialerSees ports) bool {
	return r.contact.HostID == m.roster.Contacts[m.self].HostID && dialerSees != ports{} && dialerSees == localPorts(socket, false)
}
