//go:build !amd64

package buffer

func gatherVectors([]byte, []*byte, int) bool  { return false }
func scatterVectors([]*byte, []byte, int) bool { return false }
