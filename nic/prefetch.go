package nic

// prefetch starts to load the cache line at p, and does not wait for it.
//
//go:noescape
func prefetch(p *byte)
