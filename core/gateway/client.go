package gateway

import (
	"context"
	"encoding/json"
	"reflect"
	"time"

	"github.com/gradwire/gradwire/core/base/host"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
	"github.com/gradwire/gradwire/core/wire"
)

// Dialer opens one reader's connections. It is safe for concurrent use.
type Dialer struct {
	// Traffic is that of all its clients.
	Traffic Traffic

	keys       *handshake.Reader
	encryption config.Encryption
}

// NewDialer reads the token and the encryption of the settings.
func NewDialer(settings config.Config) (*Dialer, error) {
	keys, err := handshake.NewReader(settings.Token)
	return &Dialer{keys: keys, encryption: settings.Encryption}, err
}

// Target is a gateway to dial.
type Target struct {
	Address string
	Host    handshake.Host
	// Job is zero if any will do.
	Job handshake.JobID
}

// Client is a reader's connection. One goroutine may send while another receives, and any may close it.
type Client struct {
	// Job is the one that answered.
	Job handshake.JobID

	stream *stream
}

// Dial connects. The client fails once it has waited for patience with no progress.
func (d *Dialer) Dial(ctx context.Context, to Target, patience time.Duration) (*Client, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	socket, err := transport.Dial(ctx, "tcp", to.Address)
	if err != nil {
		return nil, err
	}
	keep := context.AfterFunc(ctx, func() { _ = socket.Close() })
	c := &Client{stream: newStream(socket, patience, &d.Traffic)}
	var plain bool
	if c.Job, err = d.keys.Dial(socket, to.Host, to.Job); err == nil {
		_, err = c.Call(opening{host.ID(), socket.DialerPorts(), string(d.encryption)}, nil, &plain, nil)
	}
	if !keep() {
		err = ctx.Err()
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	c.stream.plain = plain
	return c, nil
}

// Send sends a request, whose type says which handler takes it. Replies come in the order of the requests. The host reads
// nothing while it writes, so a goroutine that sends several before it receives must keep all but the first within 64 KiB.
func (c *Client) Send(request any, data []byte) error {
	return c.stream.send(envelope{Kind: kindOf(reflect.TypeOf(request))}, request, [][]byte{data})
}

// Receive reads the next reply. Its fields go in fields unless that is nil, and its data in into if that has the capacity.
// The host's own error is a *NotHere or has a status. After any other, the client is of no more use.
func (c *Client) Receive(fields any, into []byte) ([]byte, error) {
	outer, data, err := c.stream.receive(MaxReplyBytes, into)
	switch {
	case err != nil:
		return nil, err
	case outer.NotHere != nil:
		return nil, outer.NotHere
	case outer.Failure != nil:
		return nil, outer.Failure
	case fields != nil && json.Unmarshal(outer.Fields, fields) != nil:
		return nil, wire.Malformed("the reply to a reader is of another kind than its request")
	}
	return data, nil
}

// Call is Send and then Receive.
func (c *Client) Call(request any, data []byte, fields any, into []byte) ([]byte, error) {
	if err := c.Send(request, data); err != nil {
		return nil, err
	}
	return c.Receive(fields, into)
}

// SetPatience replaces that of Dial. No call may be in progress.
func (c *Client) SetPatience(patience time.Duration) {
	c.stream.readPatience = patience
	c.stream.writePatience = patience
}

// Encrypted reports whether its messages stay in TLS.
func (c *Client) Encrypted() bool { return !c.stream.plain }

// Socket is for the connection's addresses.
func (c *Client) Socket() *transport.Socket { return c.stream.socket }

// Close ends a call that is in progress.
func (c *Client) Close() { _ = c.stream.socket.Close() }
