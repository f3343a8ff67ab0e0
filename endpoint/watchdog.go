package endpoint

import (
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/rtlstack/rtlstack/nic"
	"github.com/rtlstack/rtlstack/pci"
)

const (
	// The transmitter has hung when so many checks see no progress. They are
	// counted, not timed, so that a suspended process causes no reset. A partner
	// that may send pause frames gets longer.
	txHangChecks       = 8
	txHangChecksPaused = 20

	// interruptGrace is how long an interrupt that is due may take: the longest
	// moderation, and a TSO frame at 10 Mbit/s.
	interruptGrace = 60 * time.Millisecond

	// Resets are spaced out, further after each failure, so that a fault which
	// will not clear cannot keep the loop spinning.
	minResetGap = 20 * time.Millisecond
	maxResetGap = 10 * time.Second
)

// watchdog belongs to the poll loop.
type watchdog struct {
	nextCheck time.Time
	fault     nic.Fault // waiting for a reset; the chip is left alone until then
	nextReset time.Time
	resetGap  time.Duration

	txReclaimed uint64 // at the last check
	txStalls    int    // checks since the transmitter last moved

	// The last fault, and how far its ring had come by then.
	lastFault    nic.Fault
	lastProgress uint64
}

var faultEvents = map[nic.Fault]event{
	nic.FaultNoAnswer:      eventNoAnswer,
	nic.FaultRegistersLost: eventRegistersLost,
	nic.FaultPHYAsleep:     eventPHYAsleep,
	nic.FaultRXStalled:     eventRXStall,
	nic.FaultTXHang:        eventTXHang,
}

// wait sleeps until an interrupt, a wake-up or the watchdog's next duty. While a
// reset is due, the interrupt stays masked.
func (p *poller) wait() (interrupted bool, err error) {
	w := &p.watchdog
	if w.fault != 0 {
		return p.dev.WaitInterrupt(w.nextReset)
	}
	interrupted, err = p.unmaskAndWait(w.nextCheck)
	if interrupted || err != nil || time.Now().Before(w.nextCheck) {
		return interrupted, err
	}

	// The next round cures a lost interrupt or doorbell whether or not it is
	// noticed. This only tells it from one that is on its way, to count it.
	due := func() (due bool) {
		p.locked(func() { due = p.card.InterruptDue() })
		return due
	}
	if !due() && !p.txOwed() {
		return false, nil
	}
	deadline := time.Now().Add(interruptGrace)
	interrupted, err = p.dev.WaitInterrupt(deadline)
	switch {
	case interrupted || err != nil || time.Now().Before(deadline):
	case due():
		p.report(eventInterruptLost)
	case p.txOwed() && w.txStalls == 0:
		p.report(eventDoorbellLost)
	}
	return interrupted, err
}

// txOwed reports whether the chip has frames that it should be sending.
func (p *poller) txOwed() bool {
	p.tryAdvanceTX()
	return p.tx.pending.Load() > 0 && p.link.up.Load()
}

// handle acts on an interrupt's rarer causes. The caller holds rx.mu.
func (p *poller) handle(events nic.Events) {
	if events&nic.RXRingEmpty != 0 {
		p.report(eventRXRingEmpty)
	}
	if events&nic.RXOverflow != 0 {
		p.report(eventRXOverflow)
	}
	if events&nic.BusError != 0 {
		p.report(eventBusError)
	}
	if events&nic.LinkChanged != 0 {
		p.readLink()
	}
	switch {
	case events&nic.NoAnswer != 0:
		p.raise(nic.FaultNoAnswer)
	case events&nic.Halted != 0:
		p.raise(nic.FaultHalted)
	}
}

// raise reports a fault, and turns writers away until the reset.
func (p *poller) raise(fault nic.Fault) {
	if ev, ok := faultEvents[fault]; ok {
		p.report(ev)
	}
	p.watchdog.fault = fault
	p.tx.resetting.Store(true)
	p.tx.signal()
}

// watch does the watchdog's duties that are due. An error ends the endpoint.
func (p *poller) watch(now time.Time) error {
	if err := p.dev.Err(); err != nil {
		return err
	}
	w := &p.watchdog
	if w.fault == 0 && !now.Before(w.nextCheck) {
		w.nextCheck = now.Add(nic.CheckInterval)
		p.locked(p.check)
	}
	var err error
	if w.fault != 0 && !now.Before(w.nextReset) {
		p.locked(func() { err = p.reset() })
	}
	return err
}

// check looks for faults that raise no interrupt. The caller holds rx.mu.
func (p *poller) check() {
	switch fault := p.card.Check(); {
	case fault == nic.FaultRXQuiet:
		p.refresh()
	case fault != 0:
		p.raise(fault)
		return
	}
	p.readLink()

	w := &p.watchdog
	reclaimed := p.tx.reclaimed.Load()
	switch {
	case reclaimed != w.txReclaimed:
		w.txReclaimed, w.txStalls = reclaimed, 0
	case p.txOwed():
		w.txStalls++
	default:
		w.txStalls = 0
	}
	limit := txHangChecks
	if p.settings.Load().Pause {
		limit = txHangChecksPaused
	}
	if w.txStalls >= limit {
		p.raise(nic.FaultTXHang)
	}
}

// refresh restarts a MAC that may have gone deaf. That takes milliseconds, keeps
// the link and loses no queued frame, so it is safe on mere suspicion. If it
// fails, the next check finds the chip stopped. The caller holds rx.mu.
func (p *poller) refresh() {
	p.tx.mu.Lock()
	defer p.tx.mu.Unlock()
	p.drainTX()
	p.report(eventRXRefresh, zap.Error(p.recoverFrom(nic.FaultRXQuiet)))
}

func (p *poller) recoverFrom(fault nic.Fault) error {
	defer p.noteEmptiedRing()
	return p.card.Recover(fault)
}

// reset tries to cure the pending fault, and fails only if the card has gone.
// The caller holds rx.mu.
func (p *poller) reset() error {
	p.tx.mu.Lock()
	defer p.tx.mu.Unlock()
	w := &p.watchdog
	cure, progress := w.fault, p.rx.counts.bytes
	if cure == nic.FaultTXHang {
		progress = p.tx.reclaimed.Load()
	}
	if cure == w.lastFault && progress == w.lastProgress && cure != nic.FaultHalted {
		cure = nic.FaultRegistersLost // resetting the MAC did not help, so start from scratch
	}
	w.lastFault, w.lastProgress = w.fault, progress

	err := p.recoverFrom(cure)
	if errors.Is(err, pci.ErrGone) {
		return err
	}
	p.readLink()
	if err != nil {
		w.resetGap = min(max(2*w.resetGap, nic.CheckInterval), maxResetGap)
		p.report(eventResetFailed, zap.Stringer("cause", w.fault), zap.Error(err))
	} else {
		p.report(eventReset, zap.Stringer("cause", w.fault))
		w.fault, w.resetGap, w.txStalls = 0, minResetGap, 0
		p.tx.resetting.Store(false)
	}
	w.nextReset = time.Now().Add(w.resetGap)
	return nil
}
