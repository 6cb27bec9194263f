//go:build !amd64

package compress

func vectorPeak(*correction) (peak uint32, done int)          { return 0, 0 }
func vectorCorrect([]float32, *correction) int                { return 0 }
func vectorNorms(*laneSums, []float32) int                    { return 0 }
func vectorMark([]byte, []float32, view, float32) int         { return 0 }
func vectorAddMarked([]float32, []byte, float32, float32) int { return 0 }
func vectorNegate([]float32) int                              { return 0 }
func vectorQuantize([]byte, []float32, float32) int           { return 0 }
func vectorAddQuantized([]float32, []byte, float32) int       { return 0 }
func vectorDither([]float32, []float32, ditherStep, bool) int { return 0 }
