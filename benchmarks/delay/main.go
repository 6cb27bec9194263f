// Command delay is a router that holds each packet for a fixed time, for kernels that have no netem. It makes a TUN device
// for each host in its own network namespace, says so, and runs until its input ends. The caller moves the devices
// to the hosts. A packet goes to the host whose number, from 1, is the last byte of its IPv4 destination.
package main

import (
	"flag"
	"fmt"
	"log"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/fifo"
)

const (
	maxPacketBytes = 64 << 10
	// In an IPv4 header, the version is the first four bits and the destination ends here.
	destinationEnd = 20
)

var (
	hosts = flag.Int("hosts", 2, "devices to make, named port0, port1 and so on")
	delay = flag.Duration("delay", time.Millisecond, "time from one host to another")
)

type packet struct {
	due  time.Time
	port int
	data []byte
}

type router struct {
	// polled has each host's device, and then the standard input.
	polled []unix.PollFd
	held   fifo.Queue[packet]
	spares [][]byte
	buffer [maxPacketBytes]byte
}

func openPort(name string) (int, error) {
	descriptor, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	request, err := unix.NewIfreq(name)
	if err != nil {
		return 0, err
	}
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	return descriptor, unix.IoctlIfreq(descriptor, unix.TUNSETIFF, request)
}

// receive takes all that a host has sent.
func (r *router) receive(port int) {
	for {
		size, err := unix.Read(port, r.buffer[:])
		if err != nil {
			return
		}
		host := int(r.buffer[destinationEnd-1]) - 1
		if size < destinationEnd || r.buffer[0]>>4 != 4 || host < 0 || host >= *hosts {
			continue
		}
		var data []byte
		if last := len(r.spares) - 1; last >= 0 {
			data, r.spares = r.spares[last], r.spares[:last]
		}
		r.held.Push(packet{time.Now().Add(*delay), int(r.polled[host].Fd), append(data, r.buffer[:size]...)})
	}
}

// deliver sends what is due, and returns the time until the next packet is, or nil.
func (r *router) deliver() *unix.Timespec {
	for r.held.Len() > 0 {
		if wait := time.Until(r.held.At(0).due); wait > 0 {
			timeout := unix.NsecToTimespec(int64(wait))
			return &timeout
		}
		due := r.held.Pop()
		_, _ = unix.Write(due.port, due.data) // A host that is down loses it.
		r.spares = append(r.spares, due.data[:0])
	}
	return nil
}

func main() {
	flag.Parse()
	// A real network does not wait for the hosts' cores. Both settings are this thread's, and only make it more exact.
	runtime.LockOSThread()
	_ = unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), -10)
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, 1, 0, 0, 0)
	r := new(router)
	for host := range *hosts {
		port, err := openPort(fmt.Sprint("port", host))
		if err != nil {
			log.Fatalf("cannot make a TUN device: %v", err)
		}
		r.polled = append(r.polled, unix.PollFd{Fd: int32(port), Events: unix.POLLIN})
	}
	r.polled = append(r.polled, unix.PollFd{Fd: int32(unix.Stdin), Events: unix.POLLIN})
	fmt.Println("ready")
	for r.polled[*hosts].Revents == 0 {
		if _, err := unix.Ppoll(r.polled, r.deliver(), nil); err != nil {
			continue // interrupted
		}
		for _, port := range r.polled[:*hosts] {
			if port.Revents&unix.POLLIN != 0 {
				r.receive(int(port.Fd))
			}
		}
	}
}
