package checkpoint

import (
	"errors"
	"fmt"
	"unicode/utf8"

	"github.com/gradwire/gradwire/core/base/tensor"
)

// KeyName is how a manifest spells a key. It has exactly one of its fields.
type KeyName struct {
	Name      *string `json:"name,omitempty"`
	NameBytes []byte  `json:"name_base64,omitempty"` // for a name that is not UTF-8
	Number    *int64  `json:"number,omitempty"`
}

// NameOf spells a string key if named, and else an integer key.
func NameOf(named bool, name string, number int64) KeyName {
	switch {
	case !named:
		return KeyName{Number: &number}
	case utf8.ValidString(name):
		return KeyName{Name: &name}
	}
	return KeyName{NameBytes: []byte(name)}
}

// Key undoes NameOf, and leaves the rest of the key empty.
func (n KeyName) Key() (Key, error) {
	switch hasName, hasBytes, hasNumber := n.Name != nil, n.NameBytes != nil, n.Number != nil; {
	case hasName && !hasBytes && !hasNumber:
		return Key{Named: true, Name: *n.Name}, nil
	case hasBytes && !hasName && !hasNumber:
		return Key{Named: true, Name: string(n.NameBytes)}, nil
	case hasNumber && !hasName && !hasBytes:
		return Key{Number: *n.Number}, nil
	}
	return Key{}, errors.New("it needs exactly one of name, name_base64 and number")
}

// Form is how a manifest spells a spec.
type Form struct {
	DType string  `json:"dtype"`
	Shape []int64 `json:"shape"`
}

// FormOf spells a spec.
func FormOf(spec tensor.Spec) Form { return Form{dtypeNames[spec.DType], shapeOf(spec)} }

// Spec undoes FormOf.
func (f Form) Spec() (tensor.Spec, error) {
	for dtype, name := range dtypeNames {
		if name == f.DType {
			return tensor.Spec{DType: dtype, Shape: f.Shape}, nil
		}
	}
	return tensor.Spec{}, fmt.Errorf("its dtype %q is unknown", f.DType)
}
