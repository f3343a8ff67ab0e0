package endpoint

import (
	"fmt"

	"github.com/rtlstack/rtlstack/pci"
)

// Settings returns the settings in force.
func (e *Endpoint) Settings() Settings { return *e.settings.Load() }

// Limits returns the ranges of the settings on this chip, with this pool.
func (e *Endpoint) Limits() Limits { return e.limits }

// Tune passes a copy of the settings to change, and puts the result in force.
// Connections carry on. After an error the old settings still hold.
func (e *Endpoint) Tune(change func(*Settings)) error {
	e.tuneMu.Lock()
	defer e.tuneMu.Unlock()
	settings := e.Settings()
	change(&settings)
	if err := e.limits.Check(settings); err != nil {
		return fmt.Errorf("endpoint: %w", err)
	}

	defer e.dev.Wake() // so that the poll loop takes up the change, and unmasks the interrupt
	e.rx.mu.Lock()
	defer e.rx.mu.Unlock()
	e.tx.mu.Lock()
	defer e.tx.mu.Unlock()
	if e.stopping.Load() {
		return fmt.Errorf("endpoint: %w", pci.ErrClosed)
	}
	config := settings.cardConfig()
	if e.card.NeedsRestart(config) {
		e.drainTX()
	}
	defer e.noteEmptiedRing()
	if err := e.card.Configure(config); err != nil {
		return fmt.Errorf("endpoint: the settings are unchanged: %w", err)
	}
	e.settings.Store(&settings)
	e.readLink()
	return nil
}
