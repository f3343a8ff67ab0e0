package endpoint

import (
	"math"
	"runtime"

	"golang.org/x/sys/cpu"
	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip/checksum"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"

	"github.com/rtlstack/rtlstack/nic"
)

// longestCopy keeps clear of a slow path in Go's copy: on an x86 without AVX, as
// most Atoms and Celerons are, it moves unaligned runs above 2 KiB byte by byte.
var longestCopy = func() int {
	if runtime.GOARCH == "amd64" && !cpu.X86.HasAVX {
		return 2 << 10
	}
	return math.MaxInt
}()

// cursor reads through a packet's views without cloning them.
type cursor struct {
	unread []byte
	next   *buffer.View
}

func newCursor(pkt *stack.PacketBuffer) cursor {
	views, skip := pkt.AsViewList()
	c := cursor{next: views.Front()}
	for c.advance() && skip >= len(c.unread) {
		skip -= len(c.unread)
	}
	c.unread = c.unread[min(skip, len(c.unread)):]
	return c
}

func (c *cursor) advance() bool {
	if c.next == nil {
		c.unread = nil
		return false
	}
	c.unread, c.next = c.next.AsSlice(), c.next.Next()
	return true
}

func (c *cursor) read(dst []byte) {
	for len(dst) > 0 && (len(c.unread) > 0 || c.advance()) {
		n := copy(dst[:min(len(dst), longestCopy)], c.unread)
		dst, c.unread = dst[n:], c.unread[n:]
	}
}

// maxHeaders has room for the longest TCP header after an IP header with options
// or an extension header.
const maxHeaders = 192

// largeSend cuts a TCP packet from the stack into pieces: single segments, or
// runs of them for the chip to cut further.
type largeSend struct {
	template  [maxHeaders]byte
	headers   nic.TCPHeaders
	headerLen int
	mss       int
	content   cursor // at the next byte of payload
	sent      int
	remaining int
}

// start takes up a packet, and reports false if it cannot be cut to fit mtu.
func (s *largeSend) start(pkt *stack.PacketBuffer, mtu int) bool {
	h := nic.TCPHeaders{IPv6: pkt.NetworkProtocolNumber == header.IPv6ProtocolNumber, IPLen: len(pkt.NetworkHeader().Slice())}
	s.headerLen = pkt.HeaderSize()
	h.TCPLen = s.headerLen - ipOffset - h.IPLen
	s.headers, s.sent, s.remaining = h, 0, pkt.Size()-s.headerLen

	// A connection keeps its MSS when the MTU is lowered.
	s.mss = mtu - h.IPLen - h.TCPLen
	if mss := int(pkt.GSOOptions.MSS); mss > 0 {
		s.mss = min(s.mss, mss)
	}
	minIPLen := header.IPv4MinimumSize
	if h.IPv6 {
		minIPLen = header.IPv6MinimumSize
	}
	if s.mss < 1 || s.headerLen > maxHeaders || h.IPLen < minIPLen || h.TCPLen < header.TCPMinimumSize {
		return false
	}
	s.content = newCursor(pkt)
	s.content.read(s.template[:s.headerLen])
	return true
}

// stampHeaders writes the headers for the next size bytes of payload, with the
// TCP checksum seeded, and returns their length. The caller reads the payload.
func (s *largeSend) stampHeaders(dst []byte, size int) int {
	copy(dst, s.template[:s.headerLen])
	ip := dst[ipOffset : ipOffset+s.headers.IPLen]
	tcp := header.TCP(dst[ipOffset+s.headers.IPLen : s.headerLen])

	flags := tcp.Flags()
	if s.sent > 0 {
		flags &^= header.TCPFlagCwr
		tcp.SetSequenceNumber(tcp.SequenceNumber() + uint32(s.sent))
		if !s.headers.IPv6 {
			header.IPv4(ip).SetID(header.IPv4(ip).ID() + uint16(ceilDiv(s.sent, s.mss)))
		}
	}
	s.sent += size
	s.remaining -= size
	if s.remaining > 0 {
		flags &^= header.TCPFlagFin | header.TCPFlagPsh
	}
	tcp.SetFlags(uint8(flags))

	setIPLength(ip, s.headers.IPv6, len(tcp)+size)
	tcp.SetChecksum(tcpPseudoSum(ip, s.headers.IPv6, len(tcp)+size))
	return s.headerLen
}

// cutSegment writes the next segment, of size bytes of payload, into dst and
// returns the frame. Unless finish is set its TCP checksum is only seeded.
func (s *largeSend) cutSegment(dst []byte, size int, finish bool) []byte {
	frame := dst[:s.headerLen+size]
	s.content.read(frame[s.stampHeaders(frame, size):])
	if finish {
		tcp := header.TCP(frame[ipOffset+s.headers.IPLen:])
		tcp.SetChecksum(^checksum.Checksum(tcp, 0))
	}
	return frame
}
