package scratch

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/status"
)

func TestAFileIsPrivateAndReadsBackFromTheDisk(t *testing.T) {
	folder := filepath.Join(t.TempDir(), "new", "folder")
	file, err := Create(folder)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	data := make([]byte, 1<<20)
	for i := range data {
		data[i] = byte(i * 7 / 5)
	}
	if err := file.Write([]int64{0, 1 << 19}, data); err != nil {
		t.Fatal(err)
	}
	var stat unix.Stat_t
	names, _ := os.ReadDir(folder)
	if err := unix.Fstat(file.descriptor, &stat); err != nil || stat.Nlink != 0 || stat.Mode&0o077 != 0 || len(names) > 0 {
		t.Errorf("the file has %d links and mode %o, in a folder of %v: %v", stat.Nlink, stat.Mode, names, err)
	}
	for range 2 {
		offsets := slices.Repeat([]int64{900_000, 4000, 4516, 5032, 17}, 101)
		got, want := make([]byte, len(offsets)*516), []byte{}
		for _, offset := range offsets {
			want = append(want, data[offset:][:516]...)
		}
		if err := file.Read(offsets, got); err != nil || !bytes.Equal(got, want) {
			t.Errorf("other bytes came back: %v", err)
		}
		_ = unix.Fdatasync(file.descriptor)
		_ = unix.Fadvise(file.descriptor, 0, 0, unix.FADV_DONTNEED)
	}
	if err := file.Read([]int64{1<<20 - 1}, make([]byte, 2)); status.CodeOf(err) != status.Resource {
		t.Errorf("a read past the end gave %v", err)
	}
}

func TestAFailedGrowthKeepsWhatWasWrittenPastTheReserve(t *testing.T) {
	file, err := Create(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	got := make([]byte, 4)
	if err := file.Write([]int64{9000, 10}, []byte("abcd")); err != nil || file.Grow(-1) == nil {
		t.Fatal(err)
	}
	if err := file.Read([]int64{10, 9000}, got); err != nil || string(got) != "cdab" {
		t.Errorf("got %q: %v", got, err)
	}
}

func TestAFolderThatCannotBeUsedIsNamed(t *testing.T) {
	blocked := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(blocked, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	for _, folder := range []string{"", blocked} {
		if _, err := Create(folder); status.CodeOf(err) != status.Config || !strings.Contains(err.Error(), "GRADWIRE_STORAGE") {
			t.Errorf("%q gave %v", folder, err)
		}
	}
}
