package reader

import (
	"context"

	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/versions"
)

// A Take asks for about a block's bytes, so that other readers can have each block soon after this one. Several are
// outstanding, and their sizes keep to what gateway.Client.Send allows.
const mostTakes, mostTakePieces = 8, 64

// order is a piece to get from a server. If taken is not nil, it hears when that has come, and must have room.
type order struct {
	*want
	taken chan<- struct{}
}

func (t *transfer) askServers(wants []*want, taken chan<- struct{}) {
	byAddress := map[string][]order{}
	for _, w := range wants {
		address := t.version.routeOf(w.change.block).Address
		byAddress[address] = append(byAddress[address], order{w, taken})
	}
	for address, orders := range byAddress {
		t.servers[address].push(orders...)
	}
}

// takeFrom gets pieces from one server until the transfer ends. If that succeeds, it leaves no reply outstanding.
func (t *transfer) takeFrom(address string, orders *queue[order]) error {
	waiting := orders.drain(t.active, nil, true)
	if len(waiting) == 0 {
		return nil
	}
	client, err := t.version.data.to(t.version.attempt, address)
	if err != nil {
		return err
	}
	defer context.AfterFunc(t.tasks.ctx, client.Close)()
	var sent [][]order
	for t.active.Err() == nil || len(sent) > 0 {
		for len(waiting) > 0 && len(sent) < mostTakes && t.active.Err() == nil {
			var lot []order
			lot, waiting = t.nextLot(waiting)
			request := reads.Take{At: t.version.routeOf(lot[0].change.block).At, Version: t.version.ID}
			for _, each := range lot {
				request.Pieces = append(request.Pieces, each.name())
			}
			if err := client.Send(request, nil); err != nil {
				return err
			}
			sent = append(sent, lot)
		}
		if len(sent) > 0 {
			if err := t.receiveLot(client, sent[0]); err != nil {
				return err
			}
			sent = sent[1:]
		}
		waiting = orders.drain(t.active, waiting, len(waiting)+len(sent) == 0)
	}
	return nil
}

// nextLot takes the first order, and later ones of the same part.
func (t *transfer) nextLot(waiting []order) (lot, rest []order) {
	parts := len(t.version.Partitions)
	part, bytes := waiting[0].change.block%parts, 0
	rest = waiting[:0]
	for i, each := range waiting {
		if bytes >= versions.BlockBytes || len(lot) == mostTakePieces {
			return lot, append(rest, waiting[i:]...)
		}
		if each.change.block%parts == part {
			lot = append(lot, each)
			bytes += each.Bytes
		} else {
			rest = append(rest, each)
		}
	}
	return lot, rest
}

func (t *transfer) receiveLot(client *gateway.Client, lot []order) error {
	var reply reads.Taken
	data, err := client.Receive(&reply, nil)
	if err != nil {
		return err
	}
	if reply.Gone {
		return errGone
	}
	for _, each := range lot {
		if len(data) < each.Bytes {
			return wire.Malformed("a server sent less of version %d than it was asked for", t.version.Number)
		}
		if each.taken != nil {
			each.taken <- struct{}{}
		}
		t.deliver(arrival{want: each.want, data: data[:each.Bytes]})
		data = data[each.Bytes:]
	}
	return nil
}
