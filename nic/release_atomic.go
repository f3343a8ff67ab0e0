//go:build !amd64 || race

package nic

// release writes the status, in a way that the race detector takes for a hand-over.
func (d *descriptor) release(status uint32) { d.status.Store(status) }
