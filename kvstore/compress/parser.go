package compress

import (
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
)

// A parser reads one codec's parameters. It keeps the first error, so check finish once, at the end.
type parser struct {
	codec string
	given map[string]string
	asked []string
	kept  map[string]string // what differs from its default, in one spelling
	err   error
}

func (p *parser) take(name string) (text string, given bool) {
	if !slices.Contains(p.asked, name) {
		p.asked = append(p.asked, name)
	}
	text, given = p.given[name]
	return strings.ToLower(text), given
}

func (p *parser) fail(format string, arguments ...any) {
	if p.err == nil {
		p.err = status.Errorf(status.Argument, "compression "+p.codec+" "+format, arguments...)
	}
}

func (p *parser) refuse(name, want string) {
	p.fail("has %s=%q: it must be %s", name, p.given[name], want)
}

func (p *parser) require(name, meaning string) {
	if _, given := p.take(name); !given {
		p.fail("needs the parameter %q: %s", name, meaning)
	}
}

// finish puts an unknown name before other errors, since a misspelling also makes a parameter go missing.
func (p *parser) finish() error {
	for _, name := range slices.Sorted(maps.Keys(p.given)) {
		if name != "type" && name != "compressor" && !slices.Contains(p.asked, name) {
			known := "none"
			if len(p.asked) > 0 {
				known = strings.Join(p.asked, ", ")
			}
			return status.Errorf(status.Argument, "compression %s has no parameter %q: it takes %s", p.codec, name, known)
		}
	}
	return p.err
}

// number reads a finite float of 32 or 64 bits.
func (p *parser) number(name string, fallback float64, bits int, want string, valid func(float64) bool) float64 {
	text, given := p.take(name)
	if !given {
		return fallback
	}
	value, err := strconv.ParseFloat(text, bits)
	if err != nil || math.IsNaN(value) || math.IsInf(value, 0) || !valid(value) {
		p.refuse(name, want)
		return fallback
	}
	if value == 0 {
		value = 0 // -0 means the same.
	}
	if value != fallback {
		p.kept[name] = strconv.FormatFloat(value, 'g', -1, bits)
	}
	return value
}

func (p *parser) single(name string, fallback float32, want string, valid func(float32) bool) float32 {
	return float32(p.number(name, float64(fallback), 32, want, func(value float64) bool { return valid(float32(value)) }))
}

// integer also takes a whole number that is written as a float, such as "4.0".
func (p *parser) integer(name string, fallback, least, most int) int {
	const exact = 1 << 53
	want := "a whole number from " + strconv.Itoa(least)
	if most < math.MaxInt {
		want += " to " + strconv.Itoa(most)
	}
	return int(p.number(name, float64(fallback), 64, want, func(value float64) bool {
		return value == math.Trunc(value) && value >= float64(least) && value <= min(float64(most), exact)
	}))
}

func (p *parser) flag(name string, fallback bool) bool {
	text, given := p.take(name)
	if !given {
		return fallback
	}
	value, err := strconv.ParseBool(text)
	want := "true or false"
	if name == "ef" { // BytePS names the kind of error feedback, and has one kind.
		want = "vanilla, true, none or false"
		if text == "vanilla" || text == "none" {
			value, err = text == "vanilla", nil
		}
	}
	if err != nil {
		p.refuse(name, want)
	} else if value != fallback {
		p.kept[name] = strconv.FormatBool(value)
	}
	return value
}

// either reports whether the parameter has the other value.
func (p *parser) either(name, fallback, other string) bool {
	text, given := p.take(name)
	if text == other {
		p.kept[name] = other
	} else if given && text != fallback {
		p.refuse(name, fallback+" or "+other)
	}
	return text == other
}

func (p *parser) seed() uint64 {
	text, given := p.take("seed")
	seed, err := strconv.ParseUint(text, 10, 64)
	if given && err != nil {
		p.refuse("seed", "a whole number from 0 to 2^64-1")
	} else if seed != 0 {
		p.kept["seed"] = strconv.FormatUint(seed, 10)
	}
	return seed
}

func (p *parser) quota() quota {
	const want = "a fraction between 0 and 1, or a whole number of elements"
	p.require("k", want)
	return quota(p.number("k", 0, 64, want, func(k float64) bool {
		return k > 0 && k < 1 || k >= 1 && k <= 1<<62 && k == math.Trunc(k)
	}))
}

// momentum takes a number, or BytePS's "nesterov" with "momentum_mu".
func (p *parser) momentum() float32 {
	const want = "a number from 0 to below 1"
	valid := func(mu float32) bool { return mu >= 0 && mu < 1 }
	text, _ := p.take("momentum")
	if text == "nesterov" {
		mu := p.single("momentum_mu", 0.9, want, valid)
		delete(p.kept, "momentum_mu")
		if mu != 0 {
			p.kept["momentum"] = strconv.FormatFloat(float64(mu), 'g', -1, 32)
		}
		return mu
	}
	if _, given := p.take("momentum_mu"); given {
		p.fail("has momentum_mu, which needs momentum=nesterov")
	}
	if text == "none" {
		return 0
	}
	return p.single("momentum", 0, want+", or nesterov", valid)
}
