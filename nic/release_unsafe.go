//go:build amd64 && !race

package nic

import "unsafe"

// release writes the status. Go's atomic store is a locked exchange, which waits
// for every earlier store to reach the cache. The barriers give all the order needed.
func (d *descriptor) release(status uint32) { *(*uint32)(unsafe.Pointer(&d.status)) = status }
