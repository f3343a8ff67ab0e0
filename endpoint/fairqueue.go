package endpoint

import (
	"encoding/binary"
	"sync/atomic"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/rtlstack/rtlstack/bufpool"
	"github.com/rtlstack/rtlstack/nic"
)

const (
	// A flow with no more than sparseBytes unsent does not wait for its turn.
	sparseBytes = 3000

	// turnBytes is what a flow may send in one turn.
	turnBytes = 16 << 10

	// A late poll loop raises the ring's limit, to at most maxStretch times. That
	// wears off by one byte for every stretchDecay that are sent.
	maxStretch   = 16
	stretchDecay = 128
)

// laneID names the lane of a flow. Flows that hash alike share one.
type laneID uint8

// laneOf gives both directions of a flow the same lane. Only TCP is told apart
// by port, so that a datagram's fragments keep their place among whole ones.
func laneOf(frame []byte) laneID {
	var key uint32
	var protocol uint8
	var segment []byte
	word := binary.BigEndian.Uint32
	switch network, ip := header.Ethernet(frame).Type(), frame[ipOffset:]; {
	case network == header.IPv4ProtocolNumber && len(ip) >= header.IPv4MinimumSize:
		h := header.IPv4(ip)
		key, protocol = word(ip[12:])^word(ip[16:]), h.Protocol()
		if !h.More() && h.FragmentOffset() == 0 {
			segment = ip[min(int(h.HeaderLength()), len(ip)):]
		}
	case network == header.IPv6ProtocolNumber && len(ip) >= header.IPv6MinimumSize:
		key, segment = word(ip[20:])^word(ip[36:]), ip[header.IPv6MinimumSize:]
		if next := header.IPv6(ip).NextHeader(); next == uint8(header.TCPProtocolNumber) {
			protocol = next
		}
	}
	if protocol == uint8(header.TCPProtocolNumber) && len(segment) >= 4 {
		key ^= uint32(header.TCP(segment).SourcePort()^header.TCP(segment).DestinationPort()) << 8
	}
	const goldenRatio = 0x9e3779b1
	return laneID((key ^ uint32(protocol)<<24) * goldenRatio >> 24)
}

// fairQueue decides when filled buffers go on the TX ring.
//
// The chip sends in order, and one download can fill the ring with tens of
// milliseconds of data, which every ACK and small answer would wait behind. So
// the ring gets only enough to keep the wire busy. The rest waits here, in order
// within a flow, and the flows take turns by bytes (deficit round robin).
type fairQueue struct {
	limit   int            // bytes on the ring from which frames wait, while the poll loop is punctual
	stretch atomic.Int64   // twice the most bytes that the chip has lately sent between two looks
	ready   []nic.Outgoing // for the ring, and already counted as on it
	buffers int            // waiting, ready or on the ring
	onRing  atomic.Int64   // bytes

	entries     []laneEntry // by buffer
	lanes       [256]lane
	first, last *lane // of those with buffers waiting
}

type laneEntry struct {
	nic.Outgoing
	lane laneID
	next bufpool.Buffer
}

type lane struct {
	unsent     atomic.Int64 // bytes, waiting or on the ring
	waiting    int          // buffers
	head, tail bufpool.Buffer
	credit     int // bytes left of its turn
	next       *lane
}

// add takes the parts of one frame.
func (q *fairQueue) add(id laneID, parts ...nic.Outgoing) {
	var size int64
	for _, part := range parts {
		q.entries[part.Buffer] = laneEntry{Outgoing: part, lane: id}
		size += int64(part.Len)
	}
	q.buffers += len(parts)
	l := &q.lanes[id]
	if unsent := l.unsent.Add(size); l.waiting == 0 && (unsent <= sparseBytes || q.first == nil && q.hasRoom()) {
		q.ready = append(q.ready, parts...)
		q.onRing.Add(size)
		return
	}
	if l.waiting == 0 {
		l.head, l.tail, l.credit = parts[0].Buffer, parts[0].Buffer, turnBytes
		q.line(l)
	}
	for _, part := range parts {
		q.entries[l.tail].next, l.tail = part.Buffer, part.Buffer
	}
	l.waiting += len(parts)
}

func (q *fairQueue) hasRoom() bool { return q.onRing.Load() < max(int64(q.limit), q.stretch.Load()) }

// noteProgress takes the bytes sent since the last look. In a program that keeps
// all cores busy the poll loop runs every 10 ms or so, and the ring has to last.
func (q *fairQueue) noteProgress(bytes int64) {
	q.stretch.Store(min(max(q.stretch.Load()-bytes/stretchDecay, 2*bytes), maxStretch*int64(q.limit)))
}

// line puts a lane at the end of the line.
func (q *fairQueue) line(l *lane) {
	if l.next = nil; q.first == nil {
		q.first = l
	} else {
		q.last.next = l
	}
	q.last = l
}

// admit makes waiting frames ready while the ring has room.
func (q *fairQueue) admit() {
	for q.first != nil && q.hasRoom() {
		l := q.first
		if l.credit <= 0 {
			l.credit += turnBytes
			q.first = l.next
			q.line(l)
			continue
		}
		for more := true; more; l.waiting-- {
			entry := &q.entries[l.head]
			q.ready = append(q.ready, entry.Outgoing)
			q.onRing.Add(int64(entry.Len))
			l.credit -= entry.Len
			l.head, more = entry.next, entry.More
		}
		if l.waiting == 0 {
			q.first = l.next
		}
	}
}

// sent takes buffers that have left the ring off the books.
func (q *fairQueue) sent(buffers []bufpool.Buffer) {
	var total int64
	for _, b := range buffers {
		entry := &q.entries[b]
		q.lanes[entry.lane].unsent.Add(-int64(entry.Len))
		total += int64(entry.Len)
	}
	q.onRing.Add(-total)
	q.buffers -= len(buffers)
}

// reset starts afresh on an emptied ring, and returns the buffers that had not
// reached it.
func (q *fairQueue) reset() (left []bufpool.Buffer) {
	for _, part := range q.ready {
		left = append(left, part.Buffer)
	}
	for i := range q.lanes {
		l := &q.lanes[i]
		for ; l.waiting > 0; l.waiting-- {
			left, l.head = append(left, l.head), q.entries[l.head].next
		}
		l.unsent.Store(0)
	}
	q.ready, q.buffers, q.first = q.ready[:0], 0, nil
	q.onRing.Store(0)
	return left
}
