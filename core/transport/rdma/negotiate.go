//go:build rdma

package rdma

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	shortestProbe, longestProbe = time.Second, 5 * time.Second
	maxReasonBytes              = 1 << 10
)

func findSources(jobAddress netip.Addr, options Options) ([]source, error) {
	ports, err := usablePorts(listPorts(sysfs), options.Device)
	if err != nil {
		return nil, err
	}
	return listSources(sysfs, ports, options, readNetwork(jobAddress))
}

// negotiation is one end's search for rails. After each step the ends tell each other how it went,
// so they keep the same rails, and give up together.
type negotiation struct {
	socket  *transport.Socket
	options Options
	// setback is the first reason for which a route was given up.
	setback error
}

// outcome is one end's account of a step.
type outcome[T any] struct {
	Value   T      `json:"value"`
	Failure string `json:"failure,omitempty"`
}

func outcomeOf[T any](value T, failure error) outcome[T] {
	if failure != nil {
		return outcome[T]{Failure: fmt.Sprintf("%.*s", maxReasonBytes, failure)}
	}
	return outcome[T]{Value: value}
}

func (o outcome[T]) peersFailure() error {
	if o.Failure == "" {
		return nil
	}
	return fmt.Errorf("the peer reports: %s", o.Failure)
}

// findRails returns at least one, or an error.
func findRails(socket *transport.Socket, options Options) ([]*rail, error) {
	n := &negotiation{socket: socket, options: options}
	sources, failure := findSources(socket.LocalAddr().(*net.TCPAddr).AddrPort().Addr(), options)
	own := offer{Ports: offerOf(sources), MostRails: affordableRails(), Lot: rand.Uint64()}
	var peer outcome[offer]
	if err := n.exchange(outcomeOf(own, failure), &peer); err != nil {
		return nil, err
	}
	if failure = cmp.Or(failure, peer.peersFailure()); failure != nil {
		return nil, &UnavailableError{failure}
	}
	if len(peer.Value.Ports) > mostOffered || peer.Value.Lot == own.Lot {
		return nil, wire.Malformed("an offer of RDMA ports is too long, or is this end's own")
	}
	for _, routes := range planRoutes(own, peer.Value) {
		var from []source
		for _, r := range routes {
			from = append(from, sources[r.own])
		}
		rails, err := n.attempt(from)
		if len(rails) > 0 && n.setback != nil && options.Avoided != nil {
			options.Avoided(n.setback)
		}
		if len(rails) > 0 || err != nil {
			return rails, err
		}
	}
	return nil, &UnavailableError{cmp.Or(n.setback,
		fmt.Errorf("the peer has no port of the fabric and address family of %v; see gradwire doctor on both hosts", sources))}
}

// attempt returns the rails that work at both ends. Its last step is a real write, since two hosts may each have
// a working port and share no fabric.
func (n *negotiation) attempt(from []source) (_ []*rail, err error) {
	rails := make([]*rail, len(from))
	peers, err := n.step(rails, func(i int) error {
		opened, err := openPair(from[i])
		if err == nil {
			rails[i] = &rail{pair: opened}
		}
		return err
	})
	rails, peers = survivors(rails, peers)
	if err == nil {
		_, err = n.step(rails, func(i int) error { return rails[i].pair.connect(peers[i].Value, n.options.PeerTimeout) })
		rails, _ = survivors(rails, peers)
	}
	if err == nil {
		for _, r := range rails {
			r.probe()
		}
		deadline := time.Now().Add(min(max(n.options.PeerTimeout/6, shortestProbe), longestProbe, n.options.PeerTimeout/2))
		_, err = n.step(rails, func(i int) error {
			if err := rails[i].settle(deadline, -1); err != nil {
				return rails[i].pair.unreachable(fmt.Errorf("a probe of full-sized packets failed: %w", err))
			}
			return nil
		})
		rails, _ = survivors(rails, peers)
	}
	return rails, err
}

// step runs work on each rail, and closes those that fail at either end, leaving nil in their place.
// If the ends lose touch, that is all of them.
func (n *negotiation) step(rails []*rail, work func(i int) error) (theirs []outcome[endpoint], err error) {
	ours, failures := make([]outcome[endpoint], len(rails)), make([]error, len(rails))
	for i := range rails {
		var own endpoint
		if failures[i] = work(i); failures[i] == nil {
			own = rails[i].pair.own
		}
		ours[i] = outcomeOf(own, failures[i])
	}
	if err = n.exchange(ours, &theirs); err == nil && len(theirs) != len(ours) {
		err = wire.Malformed("the peer set up %d RDMA connections, in place of %d", len(theirs), len(ours))
	}
	for i, r := range rails {
		failure := err
		if err == nil {
			failure = cmp.Or(failures[i], theirs[i].peersFailure())
		}
		n.setback = cmp.Or(n.setback, failure)
		if failure != nil && r != nil {
			r.pair.close()
			rails[i] = nil
		}
	}
	return theirs, err
}

func survivors(rails []*rail, peers []outcome[endpoint]) (_ []*rail, theirs []outcome[endpoint]) {
	for i, r := range rails {
		if r != nil {
			theirs = append(theirs, peers[i])
		}
	}
	return slices.DeleteFunc(rails, func(r *rail) bool { return r == nil }), theirs
}

// exchange sends JSON after its length in 16 bits, and reads the same.
func (n *negotiation) exchange(ours, theirs any) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("setting up RDMA: %w", err)
		}
	}()
	_ = n.socket.SetDeadline(time.Now().Add(n.options.PeerTimeout))
	encoded, _ := json.Marshal(ours) // plain data
	length := uint16(len(encoded))
	if int(length) != len(encoded) {
		return errors.New("its message is too long")
	}
	if _, err = n.socket.Write(append(binary.LittleEndian.AppendUint16(nil, length), encoded...)); err != nil {
		return err
	}
	if err = binary.Read(n.socket, binary.LittleEndian, &length); err != nil {
		return err
	}
	encoded = make([]byte, length)
	if _, err = io.ReadFull(n.socket, encoded); err != nil {
		return err
	}
	if err = json.Unmarshal(encoded, theirs); err != nil {
		return wire.Malformed("%v", err)
	}
	return nil
}
