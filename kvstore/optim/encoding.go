package optim

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
)

// An entry is a setting's index in its class, then its value as a little-endian float64.
const entryBytes = 1 + 8

// Encoded is the form that travels with a push. Equal settings give equal bytes. The caller must not change them.
func (s *Settings) Encoded() []byte { return s.encoded }

// encode writes the class's name, a zero byte, and an entry for each setting that is not its default, in order.
func encode(c *class, values map[string]float64) []byte {
	encoded := append([]byte(c.name), 0)
	for index, setting := range c.settings {
		if value := values[setting.name]; value != setting.byDefault {
			encoded = binary.LittleEndian.AppendUint64(append(encoded, byte(index)), math.Float64bits(value))
		}
	}
	return slices.Clip(encoded)
}

// Decode accepts exactly what Encoded can return. The result does not refer to encoded.
func Decode(encoded []byte) (*Settings, error) {
	name, entries, _ := bytes.Cut(encoded, []byte{0})
	class, err := findClass(string(name))
	if err != nil {
		return nil, err
	}
	values := map[string]float64{}
	for entry := range slices.Chunk(entries, entryBytes) {
		if len(entry) < entryBytes || int(entry[0]) >= len(class.settings) {
			return nil, malformed(class)
		}
		values[class.settings[entry[0]].name] = math.Float64frombits(binary.LittleEndian.Uint64(entry[1:]))
	}
	settings, err := New(class.name, values)
	if err != nil {
		return nil, err
	}
	if !bytes.Equal(settings.encoded, encoded) {
		return nil, malformed(class)
	}
	return settings, nil
}

func malformed(c *class) error {
	return status.Errorf(status.Argument,
		"the encoded settings of %s are malformed: run the same version of gradwire on every node", c.name)
}
