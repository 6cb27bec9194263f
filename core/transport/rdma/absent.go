//go:build !rdma

package rdma

import "github.com/gradwire/gradwire/core/transport"

const built = false

func accessibleDevices() ([]string, error) { return nil, errNotBuilt }

func checkLockLimit() error { return errNotBuilt }

// Try says that the transport was not built in.
func Try(Options) error { return errNotBuilt }

// Connect says that the transport was not built in.
func Connect(socket *transport.Socket, _ Options) (transport.Link, error) {
	_ = socket.Close()
	return nil, errNotBuilt
}
