package control

import (
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/config"
)

// An NFS client that has missed a file goes on missing it, for up to a minute, unless the file's folder is opened.
// Here the folder is a local one, and the test shows the file only when inotify reports such an opening.
func TestAFileThatWasMissedIsFoundDespiteACache(t *testing.T) {
	onServer, onClient := filepath.Join(t.TempDir(), "job"), filepath.Join(t.TempDir(), "job")
	settings := settingsAt("", Patience)
	settings.Rendezvous = config.Rendezvous{File: onClient}
	if _, err := Dial(t.Context(), settings); !os.IsNotExist(err) {
		t.Fatalf("before the scheduler started, got %v", err)
	}
	served := settings
	served.Rendezvous.File = onServer
	service, err := Serve(served, config.Unset, slog.New(slog.DiscardHandler))
	Check(t, err)
	defer func() { _ = service.Close() }()

	watcher, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	Check(t, err)
	defer func() { _ = unix.Close(watcher) }()
	_, err = unix.InotifyAddWatch(watcher, filepath.Dir(onClient), unix.IN_OPEN)
	Check(t, err)
	for range 2 {
		if connection, err := Dial(t.Context(), settings); err == nil {
			connection.Close()
			return
		}
		if count, _ := unix.Read(watcher, make([]byte, 4096)); count > 0 {
			_ = os.Link(onServer, onClient)
		}
	}
	t.Error("the dials never had the cache refreshed")
}
