package compress

import (
	"bytes"
	"encoding/hex"
	"slices"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/wire"
)

func isMalformed(err error) bool {
	return err != nil && status.CodeOf(err) == status.CodeOf(wire.Malformed(""))
}

func TestAddRefusesAWrongLength(t *testing.T) {
	forEveryCodec(t, func(t *testing.T, s *Settings) {
		payload, sum := newSender(s, 99).push(t, normal(1, 99)), make([]float32, 99)
		for _, bad := range [][]byte{nil, payload[:1], payload[:len(payload)-1], append(slices.Clone(payload), 0)} {
			if err := s.Add(sum, bad); !isMalformed(err) {
				t.Errorf("%d bytes in place of %d: %v", len(bad), len(payload), err)
			}
		}
		if !isMalformed(s.Add(nil, payload)) || !isMalformed(s.Add(make([]float32, maxElements+1), payload)) {
			t.Error("a chunk of an impossible size was accepted")
		}
	})
}

// The good payloads also pin the formats.
func TestAddReadsKnownPayloadsAndRefusesBadCodes(t *testing.T) {
	const two, minusTwo, nan = "00000040", "000000c0", "0000c07f"
	for _, c := range []struct {
		settings, good string
		want           []float32
		bad            []string
	}{
		{"2bit", "01 04", []float32{0.5, 0, -0.5, 0}, []string{"01 01", "10 00", "00 10"}},
		{"1bit", "09", []float32{1, -1, -1, 1}, []string{"19"}},
		{"onebit", two + "02", []float32{-2, 2, -2, -2}, []string{nan + "02", minusTwo + "02", two + "82"}},
		{"topk k=2", "0100" + two + "0300" + minusTwo, []float32{0, 2, 0, -2}, []string{
			"0400" + two, "0100" + two + "0100" + two, "0000" + two + "0100" + two + "0200" + two,
		}},
		// SplitMix64's first number from the seed 0 is 0xe220a839..., which is in the last quarter.
		{"randomk k=1", "0000000000000000 01000000" + two, []float32{0, 0, 0, 2}, []string{
			"0000000000000000 00000000", "0000000000000000 ffffffff" + two,
		}},
		// The entry 0100 1 0100 is the gap 2, a minus and the level 2.
		{"dithering k=4", two + "01000000 4a00", []float32{0, -1, 0, 0}, []string{
			nan + "01000000 4a00", two + "02000000 4a00", two + "ffffffff", two + "01000000 4a01",
			two + "01000000 6a", two + "01000000 9a", two + "01000000 0220",
		}},
		{"int8", two + "00 01 7f 81", []float32{0, 2, 254, -254}, []string{two + "00 00 00 80", nan + "00 00 00 00"}},
	} {
		s, sum := parse(t, c.settings), make([]float32, 4)
		add := func(text string) error {
			payload, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
			if err != nil {
				t.Fatal(err)
			}
			return s.Add(sum, payload)
		}
		if err := add(c.good); err != nil {
			t.Fatal(c.settings, err)
		}
		requireEqual(t, c.settings, sum, c.want)
		for _, bad := range c.bad {
			if err := add(bad); !isMalformed(err) {
				t.Errorf("%s, %s: %v", c.settings, bad, err)
			}
		}
	}
}

func FuzzAdd(f *testing.F) {
	var codecs []*Settings
	for i, text := range everyCodec {
		codecs = append(codecs, parse(f, text))
		for _, elements := range []int{1, 43, 300} {
			f.Add(uint8(i), uint16(elements-1), newSender(codecs[i], elements).push(f, normal(1, elements)))
		}
	}
	f.Fuzz(func(t *testing.T, codec uint8, last uint16, payload []byte) {
		const guard = 64
		elements := int(last) + 1
		memory := slices.Repeat([]float32{7}, elements+guard)
		if err := codecs[int(codec)%len(codecs)].Add(memory[:elements], payload); err != nil && !isMalformed(err) {
			t.Fatal(err)
		}
		requireEqual(t, "memory after the sum", memory[elements:], slices.Repeat([]float32{7}, guard))
	})
}

func FuzzDecode(f *testing.F) {
	for _, text := range everyCodec {
		f.Add(parse(f, text).Encoded())
	}
	f.Fuzz(func(t *testing.T, encoded []byte) {
		s, err := Decode(encoded)
		if err != nil {
			if !isMalformed(err) {
				t.Fatal(err)
			}
			return
		}
		if again, err := New(s.Values()); err != nil || !bytes.Equal(again.Encoded(), encoded) {
			t.Fatalf("%q came back as %v, %v", encoded, again, err)
		}
		if s != nil {
			newSender(s, 43).deliver(t, normal(1, 43))
		}
	})
}
