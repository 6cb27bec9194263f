package sim

import (
	"fmt"
	"reflect"
	"strings"

	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// messageKind is a kind of frame, or of message to or from the scheduler.
type messageKind struct {
	service wire.Service
	number  uint8
	control scheduler.Kind
}

var kindNames = map[messageKind]string{}

func (k messageKind) String() string {
	if kindNames[k] == "" {
		kindNames[k] = k.name()
	}
	return kindNames[k]
}

func (k messageKind) name() string {
	switch k.service {
	case wire.ServiceLink:
		return "control " + string(k.control)
	case wire.ServiceLoop:
		return "fence"
	case wire.ServiceCollective:
		return "collective"
	case wire.ServiceKeyServer, wire.ServiceKeyWorker:
		// Decode gives the message's type even for a frame without its fields.
		_, message, _ := new(protocol.Decoder).Decode(&wire.Frame{Header: wire.Header{Kind: k.number}})
		return reflect.TypeOf(message).Elem().Name()
	}
	return "log " + logKinds[k.number]
}

// logKinds are those of kvstore/replica, by number.
var logKinds = [256]string{"hello", "ack", "probe", "begin", "commit", "filled", "append", "replay", "head", "piece", "end", "more"}

func describeFrame(frame *wire.Frame) string {
	kind := messageKind{service: frame.Service, number: frame.Kind}
	header := frame.Header
	header.Service, header.Kind, header.Group = 0, 0, 0
	text := kind.String() + describeFields(reflect.ValueOf(header))
	if frame.Service == wire.ServiceKeyServer || frame.Service == wire.ServiceKeyWorker {
		if _, message, err := new(protocol.Decoder).Decode(frame); err == nil {
			return text + " |" + describeFields(reflect.ValueOf(message).Elem())
		}
	}
	return fmt.Sprintf("%s | %v and %d bytes", text, frame.Meta[:min(len(frame.Meta), 16)], len(frame.Payload))
}

func describeMessage(message scheduler.Message) string {
	kind := message.Kind
	message.Kind, message.Group, message.Page = "", 0, nil
	return string(kind) + describeFields(reflect.ValueOf(message))
}

// describeFields leaves out those that are zero, and shows no address, since a seed's transcript must repeat.
func describeFields(fields reflect.Value) string {
	var text strings.Builder
	for field, value := range fields.Fields() {
		if field.IsExported() && !value.IsZero() {
			text.WriteString(" " + field.Name + "=" + describeValue(value))
		}
	}
	return text.String()
}

func describeValue(value reflect.Value) string {
	if (value.Kind() == reflect.Pointer || value.Kind() == reflect.Interface) && value.IsNil() {
		return "nil"
	}
	switch known := value.Interface().(type) {
	case *scheduler.MapUpdate:
		return fmt.Sprintf("(version %d, epoch %d)", known.Version, known.Epoch)
	case []byte:
		return fmt.Sprintf("(%d bytes)", len(known))
	case *protocol.Layout:
		return fmt.Sprintf("{%s ID=%d Parts=%v}", known.Name, known.ID, known.Parts)
	case error, fmt.Stringer:
		return fmt.Sprint(known)
	}
	switch value.Kind() {
	case reflect.Pointer, reflect.Interface:
		return describeValue(value.Elem())
	case reflect.Struct:
		return "{" + strings.TrimSpace(describeFields(value)) + "}"
	case reflect.Slice:
		items := make([]string, value.Len())
		for i := range items {
			items[i] = describeValue(value.Index(i))
		}
		return "[" + strings.Join(items, " ") + "]"
	}
	return fmt.Sprint(value)
}

// describeMap gives each partition as "number:primary,backup+learner", and each copy as "node/loop".
func describeMap(m *scheduler.Map) string {
	var text strings.Builder
	fmt.Fprintf(&text, "version %d, epoch %d, members %v:", m.Version, m.Epoch, m.Members)
	for number, partition := range m.Partitions {
		fmt.Fprintf(&text, " %d:%d/%d", number, partition.Primary.Node, partition.Primary.Loop)
		for _, backup := range partition.Backups {
			fmt.Fprintf(&text, ",%d/%d", backup.Node, backup.Loop)
		}
		for _, learner := range partition.Learners {
			fmt.Fprintf(&text, "+%d/%d", learner.Node, learner.Loop)
		}
	}
	return text.String()
}
