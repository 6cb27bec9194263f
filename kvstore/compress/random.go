package compress

// A generator is SplitMix64. It is part of random-k's format, since a receiver repeats the sender's draws.
type generator uint64

func (g *generator) next() uint64 {
	*g += 0x9e3779b97f4a7c15
	mixed := uint64(*g)
	mixed = (mixed ^ mixed>>30) * 0xbf58476d1ce4e5b9
	mixed = (mixed ^ mixed>>27) * 0x94d049bb133111eb
	return mixed ^ mixed>>31
}

// derive makes a seed that depends on every part.
func derive(seed uint64, parts ...uint64) uint64 {
	for _, part := range parts {
		g := generator(seed)
		g = generator(g.next() ^ part)
		seed = g.next()
	}
	return seed
}

// noise is uniform in [0, 1). It is MurmurHash3's finalizer with a key mixed in halfway, so that streams whose
// counters overlap still differ. It has no state, so a vector's lanes can compute it side by side.
func noise(counter, key uint32) float32 {
	mixed := (counter^counter>>16)*0x85ebca6b ^ key
	mixed = (mixed ^ mixed>>13) * 0xc2b2ae35
	return float32(int32((mixed^mixed>>16)>>8)) * 0x1p-24
}
