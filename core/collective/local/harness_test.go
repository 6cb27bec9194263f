package local

import (
	"errors"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/tensor"
)

// testMember is stepped by the test, so that any order of steps can be tried. Its letter says how it can be read:
// i for in place, d for directly, s for only through staging, and f for directly until the kernel changes its mind.
type testMember struct {
	*Group
	letter byte
	region *arena.Region

	asleep   bool
	exchange *Exchange
	ended    bool
	way      Way
	// buffers are the caller's memory, got the parts of it that take results, and want those results.
	buffers, got, want [][]float32
}

func (m *testMember) Exchanged(way Way, _, _ int) {
	m.ended = true
	m.way = way
}

// testNeighbor stands in for a kernel that refuses reads.
type testNeighbor struct {
	*arena.View
	reader, owner byte // their letters
	reads         int
}

func (n *testNeighbor) PeerDirect() bool { return n.reader != 's' && n.View.PeerDirect() }

func (n *testNeighbor) Read(into []byte, address uint64) error {
	n.reads++
	if n.owner == 'f' && n.reads > 2 {
		clear(into)
		return errors.New("refused")
	}
	return n.View.Read(into, address)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// views gives each of two regions a view of the other.
func views(t *testing.T, regions [2]*arena.Region) (of [2]*arena.View) {
	descriptors, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	check(t, err)
	failures := make(chan error)
	for i, descriptor := range descriptors {
		file := os.NewFile(uintptr(descriptor), "socket")
		conn, err := net.FileConn(file)
		check(t, errors.Join(err, file.Close()))
		go func() {
			var err error
			of[1-i], err = regions[i].Exchange(conn.(*net.UnixConn))
			failures <- errors.Join(err, conn.Close())
		}()
	}
	check(t, errors.Join(<-failures, <-failures))
	return of
}

func startGroup(t *testing.T, letters string) []*testMember {
	members, refs := make([]*testMember, len(letters)), make([]arena.Ref, len(letters))
	for rank := range members {
		region, err := arena.New(arena.Options{})
		check(t, err)
		memory := NewMemory(region)
		m := &testMember{letter: letters[rank], region: region}
		m.Group = NewGroup(memory, 77, rank, len(members), func(member int) { members[member].asleep = false })
		members[rank] = m
		refs[rank], err = m.Open()
		check(t, err)
		t.Cleanup(func() {
			m.Quit()
			m.Close(false)
			memory.Close()
			region.Close()
		})
	}
	for rank, m := range members {
		for other, earlier := range members[:rank] {
			of := views(t, [2]*arena.Region{m.region, earlier.region})
			earlier.Attach(rank, &testNeighbor{View: of[0], reader: earlier.letter, owner: m.letter}, refs[rank])
			m.Attach(other, &testNeighbor{View: of[1], reader: m.letter, owner: earlier.letter}, refs[other])
		}
	}
	return members
}

// numbers differ in size by so much that a sum depends on its order.
var numbers = func() (made []float32) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 1 << 21 {
		made = append(made, (random.Float32()-0.5)*float32(int(1)<<random.IntN(20)))
	}
	return made
}()

func (m *testMember) buffer(t *testing.T, count, seed int) []float32 {
	values := make([]float32, count)
	if m.letter == 'i' {
		block, err := m.region.Alloc(4 * count)
		check(t, err)
		t.Cleanup(block.Free)
		values = tensor.View[float32](block.Data)
	}
	copy(values, numbers[seed*1009:])
	m.buffers = append(m.buffers, values)
	return values
}

// begin starts an exchange on every member. A piece of its data has count numbers, or for CopyEach 0 to 2 times that.
func begin(t *testing.T, members []*testMember, number uint64, pattern Pattern, count int) {
	sends := make([][][]float32, len(members))
	for rank, m := range members {
		m.ended, m.asleep = false, false
		m.buffers, m.got, m.want = nil, nil, nil
		if pattern == FoldAndReturn {
			sends[rank] = make([][]float32, len(members))
			whole := m.buffer(t, count*len(members), 8*rank)
			for to := range members {
				sends[rank][to] = whole[to*count:][:count]
			}
			continue
		}
		for to := range members {
			switch {
			case pattern == CopySame && to > 0:
				sends[rank] = append(sends[rank], sends[rank][0])
			case pattern == CopyEach:
				sends[rank] = append(sends[rank], m.buffer(t, count*((rank+2*to)%3), 8*rank+to))
			default:
				sends[rank] = append(sends[rank], m.buffer(t, count, 8*rank+to))
			}
		}
	}
	offers := make([][]byte, len(members))
	for rank, m := range members {
		x := m.NewExchange()
		x.Pattern, x.DType = pattern, tensor.Float32
		if pattern == FoldAndReturn {
			x.Whole = tensor.BytesOf(m.buffers[0])
		}
		for other := range members {
			x.Sends[other] = tensor.BytesOf(sends[rank][other])
			got, want := sends[rank][other], slices.Clone(sends[other][rank])
			switch {
			case pattern < Fold:
				got = m.buffer(t, len(want), 99)
			case pattern == Fold && other != rank:
				continue
			default:
				want = sumInRankOrder(sends, other)
			}
			x.Receives[other] = tensor.BytesOf(got)
			m.got, m.want = append(m.got, got), append(m.want, want)
		}
		m.exchange = x
		offers[rank], _ = x.Prepare(number, nil)
	}
	for rank, m := range members {
		for other := range members {
			if other != rank {
				check(t, m.exchange.Meet(other, number, offers[other]))
			}
		}
		m.exchange.Start(m)
	}
}

func sumInRankOrder(sends [][][]float32, to int) []float32 {
	sum := slices.Clone(sends[0][to])
	for _, from := range sends[1:] {
		for i, value := range from[to] {
			sum[i] += value
		}
	}
	return sum
}

// run steps members at random, as their loops would, until all have ended or sleep, or for the given number of steps.
func run(members []*testMember, random *rand.Rand, steps int) {
	for ; steps != 0; steps-- {
		awake := slices.DeleteFunc(slices.Clone(members), func(m *testMember) bool { return m.ended || m.asleep })
		if len(awake) == 0 {
			return
		}
		// Favoring the first lets it run as far ahead as it may.
		m := awake[random.IntN(len(awake))*random.IntN(2)]
		m.Disarm()
		if !m.Step() {
			m.asleep = m.Arm()
		}
	}
}

func (m *testMember) isRight() bool {
	return slices.EqualFunc(m.got, m.want, func(got, want []float32) bool {
		return string(tensor.BytesOf(got)) == string(tensor.BytesOf(want))
	})
}
