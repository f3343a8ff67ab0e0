package endpoint

import (
	"encoding/binary"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/seqnum"
)

const (
	// An ACK is kept past its pass only while its connection has ackCushion of
	// wire time still to send beyond the next interrupt, and for at most ackHold.
	ackCushion = time.Millisecond
	ackHold    = 2 * time.Millisecond

	timestampsOnly = "\x01\x01\x08\x0a" // two no-ops, then the option's kind and length
	timestampsSize = 12

	maxBareACK = ipOffset + header.IPv6MinimumSize + header.TCPMinimumSize + timestampsSize
)

// keptACK is a connection's latest bare ACK, which the next may replace.
//
// Each ACK costs the stack more than sending a large packet does, and a later one
// says all that an earlier one did. While the connection has plenty queued, what
// an ACK would let the stack send could only join that queue.
type keptACK struct {
	ports uint32 // first, to tell flows apart cheaply
	frame [maxBareACK]byte
	parts frameParts
	lane  laneID
	since time.Time // zero during the pass in which the first came
}

// isBareACK reports whether a TCP segment only acknowledges: no data, no SACK
// blocks, no other flag, and no IP options.
func isBareACK(frame []byte, parts frameParts) bool {
	if parts.payloadLen() != 0 || parts.hasIPOptions() || header.TCP(frame[parts.l4:]).Flags() != header.TCPFlagAck {
		return false
	}
	options := frame[parts.l4+header.TCPMinimumSize : parts.payload]
	return len(options) == 0 || len(options) == timestampsSize && string(options[:len(timestampsOnly)]) == timestampsOnly
}

func (k *keptACK) sameFlow(frame []byte, parts frameParts) bool {
	return k.ports == binary.BigEndian.Uint32(frame[parts.l4:]) && sameHosts(k.frame[:], k.parts, frame, parts)
}

// outdatedBy reports whether a bare ACK of the flow acknowledges more. Duplicates
// tell of loss, so none is left out.
func (k *keptACK) outdatedBy(frame []byte, parts frameParts) bool {
	kept, later := header.TCP(k.frame[k.parts.l4:]), header.TCP(frame[parts.l4:])
	return parts == k.parts && string(frame[:ipOffset]) == string(k.frame[:ipOffset]) &&
		later.SequenceNumber() == kept.SequenceNumber() && seqnum.Value(kept.AckNumber()).LessThan(seqnum.Value(later.AckNumber()))
}

// keepACK sees each TCP segment with good checksums, and reports whether it kept
// it. Any other segment of the flow comes after the kept ACK.
func (e *Endpoint) keepACK(frame []byte, parts frameParts) bool {
	rx := &e.rx
	bare := isBareACK(frame, parts)
	for i := range rx.acks {
		k := &rx.acks[i]
		if !k.sameFlow(frame, parts) {
			continue
		}
		if bare && k.outdatedBy(frame, parts) {
			copy(k.frame[:], frame)
			rx.counts.acksMerged++
			return true
		}
		e.releaseACK(i)
		return false
	}
	if !bare || len(rx.acks) == maxFlows {
		return false
	}
	rx.merger.interrupt(frame, parts)
	rx.acks = append(rx.acks, keptACK{ports: binary.BigEndian.Uint32(frame[parts.l4:]), parts: parts, lane: laneOf(frame)})
	copy(rx.acks[len(rx.acks)-1].frame[:], frame)
	return true
}

func (e *Endpoint) releaseACK(i int) {
	rx := &e.rx
	k, last := &rx.acks[i], len(rx.acks)-1
	e.addPacket(k.frame[:k.parts.end], k.parts, nil, true)
	*k, rx.acks = rx.acks[last], rx.acks[:last]
}

// releaseACKs ends a pass. A flow with frames unsent has interrupts to come, and so
// passes, which is why the ACKs that stay need no timer.
func (e *Endpoint) releaseACKs(s *Settings) {
	var now time.Time
	cushion := max(int64(e.link.bytesIn(ackCushion+s.ModerationDelay)), e.tx.queue.stretch.Load())
	for i := len(e.rx.acks) - 1; i >= 0; i-- {
		k := &e.rx.acks[i]
		if s.Moderation == ModerationOff || s.BusyPoll || e.tx.queue.lanes[k.lane].unsent.Load() <= cushion {
			e.releaseACK(i)
			continue
		}
		if now.IsZero() {
			now = time.Now()
		}
		if k.since.IsZero() {
			k.since = now
		} else if now.Sub(k.since) >= ackHold-s.ModerationDelay {
			e.releaseACK(i)
		}
	}
}
