package endpoint

import (
	"encoding/binary"
	"math"

	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
)

// maxFlows bounds the search for a segment's flow.
const maxFlows = 32

// merger is generic receive offload: it appends a TCP segment's payload to an
// earlier packet of the same pass. The segments have verified checksums.
//
// gVisor's gro package needs a whole packet built for each segment, only to take
// it apart again. This works on the frame in the ring, so a merged segment costs
// one comparison and one view. BenchmarkMerge compares the two.
type merger struct {
	flows []flow
}

// flow is a packet that can still grow.
type flow struct {
	ports       uint32 // first, to tell flows apart cheaply
	pkt         *stack.PacketBuffer
	headers     []byte     // the packet's own, from the Ethernet header on
	parts       frameParts // of the first segment
	nextSeq     uint32
	payloadSize int
}

// open lets later segments join pkt, whose headers are given.
func (m *merger) open(pkt *stack.PacketBuffer, headers []byte, parts frameParts) {
	tcp := header.TCP(headers[parts.l4:])
	if tcp.Flags() != header.TCPFlagAck || parts.payloadLen() == 0 || parts.hasIPOptions() || len(m.flows) == maxFlows {
		return
	}
	m.flows = append(m.flows, flow{
		ports: binary.BigEndian.Uint32(tcp), pkt: pkt, headers: headers, parts: parts,
		nextSeq: tcp.SequenceNumber() + uint32(parts.payloadLen()), payloadSize: parts.payloadLen(),
	})
}

// merge appends a segment to its flow's packet if it can: the donated view if
// there is one, else a copy. If it cannot, that packet grows no more, so that
// nothing overtakes the segment.
func (m *merger) merge(frame []byte, parts frameParts, donated *buffer.View) bool {
	i := m.find(frame, parts)
	if i < 0 {
		return false
	}
	f := &m.flows[i]
	if !f.continuedBy(frame, parts) {
		m.close(i)
		return false
	}

	if donated == nil {
		donated = buffer.NewViewWithData(frame[parts.payload:])
	}
	payload := buffer.MakeWithView(donated)
	f.pkt.Data().MergeBuffer(&payload)
	f.nextSeq += uint32(parts.payloadLen())
	f.payloadSize += parts.payloadLen()

	merged, tcp := header.TCP(f.headers[parts.l4:]), header.TCP(frame[parts.l4:])
	merged.SetFlags(uint8(merged.Flags() | tcp.Flags()))
	merged.SetWindowSize(tcp.WindowSize())
	if parts.payloadLen() < f.parts.payloadLen() {
		m.close(i) // the stack takes all segments but the last to be of one size
	}
	return true
}

// interrupt ends the growth of the packet of a segment's flow.
func (m *merger) interrupt(frame []byte, parts frameParts) {
	if i := m.find(frame, parts); i >= 0 {
		m.close(i)
	}
}

func (m *merger) find(frame []byte, parts frameParts) int {
	ports := binary.BigEndian.Uint32(frame[parts.l4:])
	for i := len(m.flows) - 1; i >= 0; i-- {
		f := &m.flows[i]
		if f.ports == ports && sameHosts(f.headers, f.parts, frame, parts) {
			return i
		}
	}
	return -1
}

// continuedBy reports whether a segment of the flow is the next, and says nothing
// that merging would lose.
func (f *flow) continuedBy(frame []byte, parts frameParts) bool {
	size := parts.payloadLen()
	if parts.l4 != f.parts.l4 || parts.payload != f.parts.payload || size == 0 || size > f.parts.payloadLen() ||
		parts.payload-ipOffset+f.payloadSize+size > math.MaxUint16 {
		return false
	}
	same := func(from, to int) bool { return string(frame[from:to]) == string(f.headers[from:to]) }
	if f.parts.ipv6() {
		// Ethernet header, traffic class and flow label; hop limit.
		if !same(0, ipOffset+4) || !same(ipOffset+7, ipOffset+8) {
			return false
		}
	} else if !same(0, ipOffset+2) || !same(ipOffset+6, ipOffset+9) { // Ethernet header and TOS; flags and TTL
		return false
	}
	tcp := header.TCP(frame[parts.l4:])
	return tcp.SequenceNumber() == f.nextSeq && tcp.Flags()&^header.TCPFlagPsh == header.TCPFlagAck &&
		tcp.AckNumber() == header.TCP(f.headers[parts.l4:]).AckNumber() &&
		same(parts.l4+header.TCPMinimumSize, parts.payload)
}

func (m *merger) close(i int) {
	if f := &m.flows[i]; f.payloadSize > f.parts.payloadLen() {
		setIPLength(f.headers[ipOffset:f.parts.l4], f.parts.ipv6(), f.parts.payload-f.parts.l4+f.payloadSize)
		f.pkt.GROSegmentSize = uint16(f.parts.payloadLen())
	}
	last := len(m.flows) - 1
	m.flows[i], m.flows[last] = m.flows[last], flow{}
	m.flows = m.flows[:last]
}

// finish makes every packet ready for delivery.
func (m *merger) finish() {
	for len(m.flows) > 0 {
		m.close(len(m.flows) - 1)
	}
}
