package control

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"time"

	"github.com/gradwire/gradwire/core/transport"
)

// These are from the protocol of torch's TCPStore, which uses the host's byte order.
const (
	torchValidate, torchSet, torchCompareAndSet = 0, 1, 2
	torchMagic                                  = 0x3C85F7CE
)

const noticeKey = "/gradwire/scheduler"

// torchStore keeps a scheduler's notice in torch's store. Anyone may write there, so it holds no secret, and
// what it says is believed only once the handshake has passed. It connects on first use, and again after a failure.
type torchStore struct {
	address string
	socket  *transport.Socket
}

func (s *torchStore) put(ctx context.Context, content notice) error {
	encoded, _ := json.Marshal(content) // plain data
	return s.request(ctx, torchSet, []string{noticeKey, string(encoded)}, func() error { return nil })
}

// get uses compare-and-set, which unlike a get is answered even if the key is absent. It changes nothing.
func (s *torchStore) get(ctx context.Context) (content notice, err error) {
	var encoded []byte
	err = s.request(ctx, torchCompareAndSet, []string{noticeKey, "-", "-"}, func() error {
		var length uint64
		if err := binary.Read(s.socket, binary.NativeEndian, &length); err != nil {
			return err
		}
		if length > maxNoticeBytes {
			return errors.New("what listens there is not torch's store")
		}
		encoded = make([]byte, length)
		_, err := io.ReadFull(s.socket, encoded)
		return err
	})
	if err != nil {
		return content, err
	}
	return parseNotice(encoded)
}

func (s *torchStore) request(ctx context.Context, query byte, arguments []string, readAnswer func() error) (err error) {
	var message []byte
	if s.socket == nil {
		if s.socket, err = connect(ctx, s.address, connectTimeout); err != nil {
			return err
		}
		message = binary.NativeEndian.AppendUint32([]byte{torchValidate}, torchMagic)
	}
	message = append(message, query)
	for _, argument := range arguments {
		message = append(binary.NativeEndian.AppendUint64(message, uint64(len(argument))), argument...)
	}
	socket := s.socket
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	_ = socket.SetDeadline(time.Now().Add(connectTimeout))
	if _, err = socket.Write(message); err == nil {
		err = readAnswer()
	}
	if err != nil {
		s.close()
	}
	return err
}

func (s *torchStore) close() {
	if s.socket != nil {
		_ = s.socket.Close()
		s.socket = nil
	}
}
