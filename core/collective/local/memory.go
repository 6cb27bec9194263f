package local

import "github.com/gradwire/gradwire/core/arena"

const (
	// stagingBytes is one exchange's staging area. A call touches only the pieces that it needs.
	stagingBytes = 2 << 20
	// maxStagingAreas bounds a node's staging. A call that finds none free goes in frames.
	maxStagingAreas = 8
)

// Memory is what a node's groups share.
type Memory struct {
	region *arena.Region
	spare  []*arena.Block // staging areas, the warmest last
	areas  int
	// unused counts the first spares, which no call has taken since the last Trim.
	unused int
	// scratch takes the pieces that are read from other processes, until they are folded.
	scratch []byte
}

// NewMemory takes nothing from the region until it is needed.
func NewMemory(region *arena.Region) *Memory { return &Memory{region: region} }

// takeStaging is nil if there is no more.
func (m *Memory) takeStaging() *arena.Block {
	if last := len(m.spare) - 1; last >= 0 {
		area := m.spare[last]
		m.spare = m.spare[:last]
		m.unused = min(m.unused, last)
		return area
	}
	if m.areas == maxStagingAreas {
		return nil
	}
	area, err := m.region.Reserve(stagingBytes)
	if err != nil {
		return nil
	}
	m.areas++
	return area
}

func (m *Memory) putStaging(area *arena.Block) { m.spare = append(m.spare, area) }

// retireStaging is for an area that another member may yet write.
func (m *Memory) retireStaging(area *arena.Block) {
	area.Retire()
	m.areas--
}

// Trim frees the staging areas that have been idle since the last Trim.
func (m *Memory) Trim() {
	for _, area := range m.spare[:m.unused] {
		area.Free()
	}
	m.areas -= m.unused
	m.spare = m.spare[m.unused:]
	m.unused = len(m.spare)
}

// Close frees every staging area. The groups must have quit.
func (m *Memory) Close() {
	m.unused = len(m.spare)
	m.Trim()
}

// scratchFor has room for a piece from each member. A staging area has it for all but one.
func (m *Memory) scratchFor(position, pieceBytes int) []byte {
	if m.scratch == nil {
		m.scratch = make([]byte, stagingBytes/depth+maxPieceBytes)
	}
	return m.scratch[position*pieceBytes:][:pieceBytes]
}
