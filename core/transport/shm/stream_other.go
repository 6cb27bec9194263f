//go:build !amd64

package shm

func streamCopy(to, from []byte) { copy(to, from) }
