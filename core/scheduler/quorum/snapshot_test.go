package quorum

import (
	"bytes"
	"reflect"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
)

// filler gives every field, at any depth, a value that is not zero.
type filler struct {
	t     *testing.T
	count uint64
	path  map[reflect.Type]int
}

func (f *filler) fill(v reflect.Value) {
	f.count++
	f.path[v.Type()]++
	defer func() { f.path[v.Type()]-- }()
	switch kind := v.Kind(); {
	case f.path[v.Type()] > 2 || v.Type() == reflect.TypeFor[[]Effect]():
	case kind == reflect.Bool:
		v.SetBool(true)
	case v.CanInt():
		v.SetInt(-int64(f.count%100) - 1)
	case v.CanUint():
		v.SetUint(f.count%100 + 1)
	case v.CanFloat():
		v.SetFloat(float64(f.count) + 0.5)
	case kind == reflect.String:
		v.SetString(string(rune(f.count)))
	case kind == reflect.Struct:
		for i := range v.NumField() {
			f.fill(field(v, i))
		}
	case kind == reflect.Slice || kind == reflect.Array:
		if kind == reflect.Slice {
			v.Set(reflect.MakeSlice(v.Type(), 2, 2))
		}
		for i := range v.Len() {
			f.fill(v.Index(i))
		}
	case kind == reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
		for range 2 {
			key, value := reflect.New(v.Type().Key()).Elem(), reflect.New(v.Type().Elem()).Elem()
			f.fill(key)
			f.fill(value)
			v.SetMapIndex(key, value)
		}
	case kind == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		f.fill(v.Elem())
	case v.Type() == errorType:
		v.Set(reflect.ValueOf(status.Errorf(status.PeerLost, "failure %d", f.count)))
	default:
		f.t.Errorf("the scheduler's state has a %v, which a snapshot cannot hold", v.Type())
	}
}

func filledState(t *testing.T) *state {
	full := new(state)
	(&filler{t: t, path: map[reflect.Type]int{}}).fill(reflect.ValueOf(full).Elem())
	return full
}

func TestASnapshotLeavesNoFieldOut(t *testing.T) {
	for _, original := range []*state{filledState(t), {}, {sessions: map[ID]*session{}, ended: []ID{}}} {
		encoded := encodeSnapshot(original)
		restored, err := decodeSnapshot[state](encoded)
		if err != nil || !reflect.DeepEqual(original, restored) || !bytes.Equal(encodeSnapshot(restored), encoded) {
			t.Errorf("%+v came back as %+v, %v", original, restored, err)
		}
	}
}

func TestASnapshotHasOneCopyOfWhatIsShared(t *testing.T) {
	body := make([]byte, 1000)
	encoded := encodeSnapshot(&state{sessions: map[ID]*session{1: {outbox: []*[]byte{&body}}, 2: {outbox: []*[]byte{&body}}}})
	restored, err := decodeSnapshot[state](encoded)
	if err != nil || len(encoded) >= 2*len(body) || restored.sessions[1].outbox[0] != restored.sessions[2].outbox[0] {
		t.Errorf("it has %d bytes, and gives %v", len(encoded), err)
	}
}

func TestASnapshotThatIsCutShortIsRefused(t *testing.T) {
	encoded := encodeSnapshot(filledState(t))
	for length := 0; length < len(encoded); length += 1 + length/8 {
		if _, err := decodeSnapshot[state](encoded[:length]); err == nil {
			t.Fatalf("%d of its %d bytes were accepted", length, len(encoded))
		}
	}
}
