package forkguard

import (
	"errors"
	"os"
	"syscall"
	"testing"
)

func marked(descriptor int) bool { return Table[descriptor/32].Load()>>(descriptor%32)&1 == 1 }

func TestClosingTwiceSparesWhatReusedTheNumber(t *testing.T) {
	file, err := os.Open(os.DevNull)
	if err != nil {
		t.Fatal(err)
	}
	descriptor := int(file.Fd())
	closeFile := Track(file)
	if !marked(descriptor) {
		t.Error("an open file is not marked")
	}
	if closeFile(); marked(descriptor) || !errors.Is(file.Close(), os.ErrClosed) {
		t.Error("the file is still marked, or open")
	}
	if err := syscall.Dup3(syscall.Stderr, descriptor, 0); err != nil {
		t.Fatal(err)
	}
	Add(descriptor)
	if closeFile(); !marked(descriptor) {
		t.Error("a second close unmarked another file")
	}
	if Close(descriptor); marked(descriptor) || !errors.Is(syscall.Close(descriptor), syscall.EBADF) {
		t.Error("the descriptor is still marked, or open")
	}
}
