package quorum

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/status"
)

// A snapshot is made by reflection, so that no field of the scheduler can be left out, and none has to be exported.
// Pointers that are equal stay equal, and nil stays apart from empty. An error keeps its code and its text.
// Equal states give equal bytes. The standard encodings do none of this.

var errorType = reflect.TypeFor[error]()

type pointer struct {
	address unsafe.Pointer
	target  reflect.Type
}

type encoder struct {
	bytes    []byte
	pointers map[pointer]uint64 // numbered from 1
}

func encodeSnapshot[T any](root *T) []byte {
	e := encoder{pointers: map[pointer]uint64{}}
	e.value(reflect.ValueOf(root).Elem())
	return e.bytes
}

// field lifts reflection's ban on unexported fields. The struct must be addressable.
func field(of reflect.Value, index int) reflect.Value {
	f := of.Field(index)
	return reflect.NewAt(f.Type(), f.Addr().UnsafePointer()).Elem()
}

func addressable(v reflect.Value) reflect.Value {
	copied := reflect.New(v.Type()).Elem()
	copied.Set(v)
	return copied
}

func (e *encoder) number(n uint64) { e.bytes = binary.AppendUvarint(e.bytes, n) }

// length writes 0 for nil.
func (e *encoder) length(v reflect.Value) {
	if v.IsNil() {
		e.number(0)
	} else {
		e.number(uint64(v.Len()) + 1)
	}
}

func (e *encoder) value(v reflect.Value) {
	switch kind := v.Kind(); {
	case kind == reflect.Bool && v.Bool():
		e.number(1)
	case kind == reflect.Bool:
		e.number(0)
	case v.CanInt():
		e.number(uint64(v.Int()))
	case v.CanUint():
		e.number(v.Uint())
	case v.CanFloat():
		e.number(math.Float64bits(v.Float()))
	case kind == reflect.String:
		e.number(uint64(v.Len()))
		e.bytes = append(e.bytes, v.String()...)
	case kind == reflect.Struct:
		for i := range v.NumField() {
			e.value(field(v, i))
		}
	case kind == reflect.Array:
		e.elements(v)
	case kind == reflect.Slice:
		e.length(v)
		e.elements(v)
	case kind == reflect.Map:
		e.entries(v)
	case kind == reflect.Pointer:
		e.pointer(v)
	case v.Type() == errorType:
		failure, _ := v.Interface().(error)
		e.pointer(reflect.ValueOf(status.From(failure)))
	default:
		panic(fmt.Sprintf("a snapshot cannot hold a %v", v.Type()))
	}
}

func (e *encoder) elements(v reflect.Value) {
	if v.Type().Elem().Kind() == reflect.Uint8 {
		e.bytes = append(e.bytes, v.Bytes()...)
		return
	}
	for i := range v.Len() {
		e.value(v.Index(i))
	}
}

// entries are sorted by their encoded keys, which hold no pointers.
func (e *encoder) entries(v reflect.Value) {
	type entry struct {
		key   []byte
		value reflect.Value
	}
	var sorted []entry
	for key, value := range v.Seq2() {
		var encoded encoder
		encoded.value(addressable(key))
		sorted = append(sorted, entry{encoded.bytes, addressable(value)})
	}
	slices.SortFunc(sorted, func(a, b entry) int { return bytes.Compare(a.key, b.key) })
	e.length(v)
	for _, each := range sorted {
		e.bytes = append(e.bytes, each.key...)
		e.value(each.value)
	}
}

// pointer writes its number, and what it points to the first time.
func (e *encoder) pointer(v reflect.Value) {
	key := pointer{v.UnsafePointer(), v.Type()}
	if number, seen := e.pointers[key]; seen || v.IsNil() {
		e.number(number)
		return
	}
	e.pointers[key] = uint64(len(e.pointers)) + 1
	e.number(e.pointers[key])
	e.value(v.Elem())
}

var errMalformedSnapshot = errors.New("a snapshot of the scheduler is malformed")

// decoder reads zeros once it has failed, which ends every loop.
type decoder struct {
	bytes    []byte
	pointers []reflect.Value
	failed   bool
}

func decodeSnapshot[T any](encoded []byte) (*T, error) {
	root, d := new(T), decoder{bytes: encoded}
	d.value(reflect.ValueOf(root).Elem())
	if d.failed || len(d.bytes) > 0 {
		return nil, errMalformedSnapshot
	}
	return root, nil
}

func (d *decoder) number() uint64 {
	n, used := binary.Uvarint(d.bytes)
	if d.failed = d.failed || used <= 0; d.failed {
		return 0
	}
	d.bytes = d.bytes[used:]
	return n
}

// bounded checks a count of things that take at least a byte each.
func (d *decoder) bounded(count uint64) int {
	if d.failed = d.failed || count > uint64(len(d.bytes)); d.failed {
		return 0
	}
	return int(count)
}

func (d *decoder) take(count uint64) []byte {
	taken := d.bytes[:d.bounded(count)]
	d.bytes = d.bytes[len(taken):]
	return taken
}

func (d *decoder) value(v reflect.Value) {
	switch kind := v.Kind(); {
	case kind == reflect.Bool:
		v.SetBool(d.number() != 0)
	case v.CanInt():
		v.SetInt(int64(d.number()))
	case v.CanUint():
		v.SetUint(d.number())
	case v.CanFloat():
		v.SetFloat(math.Float64frombits(d.number()))
	case kind == reflect.String:
		v.SetString(string(d.take(d.number())))
	case kind == reflect.Struct:
		for i := range v.NumField() {
			d.value(field(v, i))
		}
	case kind == reflect.Array:
		d.elements(v)
	case kind == reflect.Slice:
		if length := d.number(); length > 0 {
			count := d.bounded(length - 1)
			v.Set(reflect.MakeSlice(v.Type(), count, count))
			d.elements(v)
		}
	case kind == reflect.Map:
		d.entries(v)
	case kind == reflect.Pointer:
		d.pointer(v)
	default:
		var failure *status.Error
		if d.pointer(reflect.ValueOf(&failure).Elem()); failure != nil {
			v.Set(reflect.ValueOf(failure))
		}
	}
}

func (d *decoder) elements(v reflect.Value) {
	if v.Type().Elem().Kind() == reflect.Uint8 {
		copy(v.Bytes(), d.take(uint64(v.Len())))
		return
	}
	for i := range v.Len() {
		d.value(v.Index(i))
	}
}

func (d *decoder) entries(v reflect.Value) {
	length := d.number()
	if length == 0 {
		return
	}
	v.Set(reflect.MakeMap(v.Type()))
	for range d.bounded(length - 1) {
		key, value := reflect.New(v.Type().Key()).Elem(), reflect.New(v.Type().Elem()).Elem()
		d.value(key)
		d.value(value)
		v.SetMapIndex(key, value)
	}
}

func (d *decoder) pointer(v reflect.Value) {
	switch number, known := d.number(), uint64(len(d.pointers)); {
	case number == 0:
	case number == known+1:
		v.Set(reflect.New(v.Type().Elem()))
		d.pointers = append(d.pointers, v.Elem().Addr())
		d.value(v.Elem())
	case number <= known && d.pointers[number-1].Type() == v.Type():
		v.Set(d.pointers[number-1])
	default:
		d.failed = true
	}
}
