package published

import (
	"slices"
	"time"
)

// MostPinned bounds the versions that readers keep on one part, however many readers share each.
const MostPinned = 3

// IdleAfter is how long a pinned version may go unread before another can take its place.
const IdleAfter = 5 * time.Second

// Pin keeps a version on one copy of one part. It is in no record and no snapshot.
type Pin struct {
	part    *Part
	version *version
	holders int
	used    time.Time
}

func (p *Part) pinOf(id uint64) *Pin {
	if at := slices.IndexFunc(p.pins, func(pin *Pin) bool { return pin.version.Version == id }); at >= 0 {
		return p.pins[at]
	}
	return nil
}

// Pin adds a holder to a version's pin. It returns nil if the version is gone, or there is no room.
func (p *Part) Pin(id uint64, now time.Time) *Pin {
	pin := p.pinOf(id)
	if pin == nil {
		wanted := p.held(id)
		if wanted == nil || !p.makeRoom(now) {
			return nil
		}
		pin = &Pin{part: p, version: wanted}
		p.pins = append(p.pins, pin)
	}
	pin.holders++
	pin.used = now
	return pin
}

func (p *Part) makeRoom(now time.Time) bool {
	if len(p.pins) < MostPinned {
		return true
	}
	idlest := slices.MinFunc(p.pins, func(a, b *Pin) int { return a.used.Compare(b.used) })
	if now.Sub(idlest.used) < IdleAfter {
		return false
	}
	idlest.end()
	return true
}

// Touch says that a version is being read.
func (p *Part) Touch(id uint64, now time.Time) {
	if pin := p.pinOf(id); pin != nil {
		pin.used = now
	}
}

// Release drops a holder. The pin may be nil, or have ended.
func (pin *Pin) Release() {
	if pin == nil {
		return
	}
	pin.holders--
	if pin.holders == 0 {
		pin.end()
	}
}

func (pin *Pin) end() {
	p := pin.part
	if at := slices.Index(p.pins, pin); at >= 0 {
		p.pins = slices.Delete(p.pins, at, at+1)
		p.freeIfUnused(pin.version)
	}
}
