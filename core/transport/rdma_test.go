package transport_test

import (
	"flag"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/rdma"
)

// RDMA needs a device, so it joins the suite only when asked to, as it is by tests/rdma/run.sh.
func init() {
	sealed := flag.Bool("sealed", false, "encrypt the RDMA links; it must come before -rdma")
	flag.Func("rdma", "run the suite on RDMA alone, with this `device`, which may be empty", func(device string) error {
		transports, dropping = []linkKind{{"rdma", connectRDMA(rdma.Options{Device: device, PeerTimeout: time.Minute, Sealed: *sealed}), true}}, nil
		patience *= 5 // the device may be emulated
		return nil
	})
}

func connectRDMA(options rdma.Options) func(*testing.T) (a, b transport.Link) {
	return func(t *testing.T) (a, b transport.Link) {
		dialed, accepted := sockets(t, "tcp")
		secure(t, dialed, accepted)
		together(t,
			func() (err error) { a, err = rdma.Connect(dialed, options); return err },
			func() (err error) { b, err = rdma.Connect(accepted, options); return err })
		return a, b
	}
}

// Each frame is flushed alone, which a transport may have to count apart from its bytes.
func TestManyFlushesToAStalledReaderLoseNothing(t *testing.T) {
	eachTransport(t, remoteLinks, func(t *testing.T, a, b *end) {
		for range 3 {
			for range 400 {
				a.plan(b, shape{payloadBytes: 8})
				must(t, a.step())
			}
			must(t, finish(a, b))
		}
	})
}
