package worker_test

import (
	"bytes"
	"cmp"
	"errors"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/kvstore/worker"
)

// dropLinks resets or closes about half of this process's data connections, and returns how many.
func dropLinks(random *rand.Rand) (dropped int64) {
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		number, _ := strconv.Atoi(entry.Name())
		socket, err := unix.FcntlInt(uintptr(number), unix.F_DUPFD_CLOEXEC, 0) // its owner may close it meanwhile
		if err != nil {
			continue
		}
		const probesOfADataLink = 127
		if probes, _ := unix.GetsockoptInt(socket, unix.IPPROTO_TCP, unix.TCP_KEEPCNT); probes == probesOfADataLink && random.IntN(2) == 0 {
			if dropped++; random.IntN(2) == 0 {
				_ = unix.Shutdown(socket, unix.SHUT_RDWR)
			} else {
				var nowhere unix.RawSockaddr // connecting to it sends a reset
				_, _, _ = unix.Syscall(unix.SYS_CONNECT, uintptr(socket), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
			}
		}
		_ = unix.Close(socket)
	}
	return dropped
}

func TestEveryRequestCountsOnceWhileConnectionsKeepDropping(t *testing.T) {
	onLayouts(t, []layout{{3, 0, "tcpx3"}, {3, 2, "tcp"}}, func(t *testing.T, j *job) {
		adders, summers, of := j.open(asynchronous(-1)), j.open(), floats(3*chunk+5)
		var dropped atomic.Int64
		var over atomic.Bool
		var dropper sync.WaitGroup
		dropper.Go(func() {
			for random := rand.New(rand.NewPCG(1, 2)); !over.Load(); time.Sleep(time.Duration(random.IntN(20)) * time.Millisecond) {
				dropped.Add(dropLinks(random))
			}
		})
		defer dropper.Wait()
		defer over.Store(true)
		each(t, adders, func(_ int, store *worker.Store) error { return initKey(store, 0, zeros(of)).wait() })
		initEverywhere(t, summers, 1, of)
		steps := 0
		for ; steps < 10 || dropped.Load() < 100; steps++ {
			each(t, summers, func(rank int, store *worker.Store) error {
				reduced := summed(of, rank+steps)
				adding, reducing := push(adders[rank], 0, filled(of, float32(1+rank))), allReduce(store, "", reduced)
				return cmp.Or(sumsOneRound(store, 1, of), waitAll(adding, reducing), holds(reduced, series(steps, 3)...))
			})
		}
		saved := saveAll(t, adders)
		check(t, push(adders[0], 0, filled(of, 1)).wait())
		loadAll(t, adders, saved)
		each(t, adders, func(_ int, store *worker.Store) error {
			total := zeros(of)
			if err := pull(store, 0, total).wait(); err != nil || bytes.Equal(total.Data, filled(of, float32(6*steps)).Data) {
				return err
			}
			return errors.New("a push was lost or added twice")
		})
	})
}
