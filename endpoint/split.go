package endpoint

import (
	"bytes"
	"encoding/binary"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/checksum"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/rtlstack/rtlstack/nic"
)

const ipOffset = header.EthernetMinimumSize

// frameParts locates the parts of a received frame.
//
// Only well-formed, unfragmented TCP and UDP straight after the IP header has a
// transport and a payload. Anything else is all header, so it is copied whole
// and left to the stack, which keeps fragments for a long time.
type frameParts struct {
	network   tcpip.NetworkProtocolNumber
	transport tcpip.TransportProtocolNumber
	l4        int // where the transport header starts
	payload   int // where the payload starts
	end       int // where any padding starts
}

func (p frameParts) payloadLen() int { return p.end - p.payload }

func (p frameParts) ipv6() bool { return p.network == header.IPv6ProtocolNumber }

func (p frameParts) hasIPOptions() bool { return !p.ipv6() && p.l4 != ipOffset+header.IPv4MinimumSize }

// split parses a frame that has at least an Ethernet header.
func split(frame []byte) frameParts {
	opaque := frameParts{network: header.Ethernet(frame).Type(), payload: len(frame), end: len(frame)}
	p, ip := opaque, frame[ipOffset:]
	switch {
	case p.network == header.IPv4ProtocolNumber && len(ip) >= header.IPv4MinimumSize:
		h := header.IPv4(ip)
		if header.IPVersion(ip) != header.IPv4Version || h.HeaderLength() < header.IPv4MinimumSize || h.More() || h.FragmentOffset() != 0 {
			return opaque
		}
		p.transport, p.l4, p.end = h.TransportProtocol(), ipOffset+int(h.HeaderLength()), ipOffset+int(h.TotalLength())
	case p.network == header.IPv6ProtocolNumber && len(ip) >= header.IPv6MinimumSize && header.IPVersion(ip) == header.IPv6Version:
		h := header.IPv6(ip)
		p.transport, p.l4 = tcpip.TransportProtocolNumber(h.NextHeader()), ipOffset+header.IPv6MinimumSize
		p.end = p.l4 + int(h.PayloadLength())
	default:
		return opaque
	}
	if p.end > len(frame) || p.end < p.l4 {
		return opaque
	}

	switch segment := frame[p.l4:p.end]; {
	case p.transport == header.TCPProtocolNumber && len(segment) >= header.TCPMinimumSize:
		size := int(header.TCP(segment).DataOffset())
		if size < header.TCPMinimumSize || size > len(segment) {
			return opaque
		}
		p.payload = p.l4 + size
	case p.transport == header.UDPProtocolNumber && len(segment) >= header.UDPMinimumSize && int(header.UDP(segment).Length()) == len(segment):
		p.payload = p.l4 + header.UDPMinimumSize
	default:
		return opaque
	}
	return p
}

// vouchedFor reports whether the chip's verdict covers the frame. It must be
// about the protocol that the frame really has, whole in this one frame.
func (p frameParts) vouchedFor(frame []byte, verdict nic.Verified) bool {
	switch p.transport {
	case header.TCPProtocolNumber:
		return verdict == nic.VerifiedTCP
	case header.UDPProtocolNumber:
		// The chip passes a missing checksum, which IPv6 forbids.
		return verdict == nic.VerifiedUDP && header.UDP(frame[p.l4:]).Checksum() != 0
	}
	return false
}

func (p frameParts) tcpChecksumsValid(frame []byte) bool {
	ip := frame[ipOffset:p.l4]
	if !p.ipv6() && !header.IPv4(ip).IsChecksumValid() {
		return false
	}
	return checksum.Checksum(frame[p.l4:p.end], tcpPseudoSum(ip, p.ipv6(), p.end-p.l4)) == 0xffff
}

// addresses returns the source and destination of an IP header, which lie side
// by side.
func addresses(ip []byte, ipv6 bool) []byte {
	if ipv6 {
		return ip[8:header.IPv6MinimumSize]
	}
	return ip[12:header.IPv4MinimumSize]
}

// sameHosts reports whether two frames go between the same IP addresses.
func sameHosts(a []byte, aParts frameParts, b []byte, bParts frameParts) bool {
	return aParts.network == bParts.network &&
		bytes.Equal(addresses(a[ipOffset:], aParts.ipv6()), addresses(b[ipOffset:], bParts.ipv6()))
}

// tcpPseudoSum sums the pseudo-header of a TCP segment of length bytes.
func tcpPseudoSum(ip []byte, ipv6 bool, length int) uint16 {
	return checksum.Checksum(addresses(ip, ipv6), checksum.Combine(uint16(header.TCPProtocolNumber), uint16(length)))
}

// setIPLength makes an IP header cover length bytes that follow it.
func setIPLength(ip []byte, ipv6 bool, length int) {
	if ipv6 {
		binary.BigEndian.PutUint16(ip[header.IPv6PayloadLenOffset:], uint16(len(ip)-header.IPv6MinimumSize+length))
		return
	}
	h := header.IPv4(ip)
	h.SetTotalLength(uint16(len(ip) + length))
	h.SetChecksum(0)
	h.SetChecksum(^h.CalculateChecksum())
}
