package tcp

import (
	"math/rand/v2"
	"testing"
	"time"
)

// run sends for 2,000 samples, over two links that take turns with pauses, on a network with this rate for each width.
// It returns the last width that was no trial, and the share of the samples that were taken at another.
func run(rateOf func(width int) float64) (settled int, elsewhere float64) {
	var tuner Tuner
	var clock time.Time
	now, random, widths := func() time.Time { return clock }, rand.New(rand.NewPCG(1, 0)), map[int]float64{}
	const samples = 2000
	for range samples {
		width := tuner.Width()
		widths[width]++
		rate := rateOf(width) * (0.92 + 0.16*random.Float64())
		bytes := max(sampleBytes, int(rate*sampleTime.Seconds())+1)
		tuner.Report(0, 1, now)
		tuner.Report(0, 1, now)
		for range 2 {
			clock = clock.Add(time.Duration(float64(bytes)/2/rate*float64(time.Second)).Round(time.Microsecond) + time.Microsecond)
			tuner.Report(bytes/2+1, -1, now)
		}
		clock = clock.Add(time.Duration(random.IntN(1e9)))
		if !tuner.trials.trying {
			settled = tuner.Width()
		}
	}
	return settled, 1 - widths[settled]/samples
}

func TestTheTunerSettlesOnTheFewestConnectionsThatFillTheCard(t *testing.T) {
	for _, c := range []struct {
		flow, card float64
		want       int
	}{{50e6, 50e6, 1}, {3e9, 3e9, 1}, {1e9, 2e9, 2}, {12e6, 50e6, 4}, {625e6, 3e9, 4}, {625e6, 12e9, maxStripes}} {
		settled, elsewhere := run(func(width int) float64 { return min(c.flow*float64(width), c.card) })
		if settled != c.want || elsewhere > 0.01 {
			t.Errorf("flows of %g on a card of %g: %d connections, and others for %.3f of the time", c.flow, c.card, settled, elsewhere)
		}
	}
}

func TestNoTrialBeginsWithoutSpareDescriptors(t *testing.T) {
	var search trials
	for range 100 {
		if search.take(1, func() bool { return false }); search.doublings > 0 {
			t.Fatal("it doubled")
		}
	}
}
