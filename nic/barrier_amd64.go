package nic

// On amd64 a device sees stores in program order, and loads are not reordered.
// Only the compiler has to be kept in order: by this call, and by the atomic
// loads of a descriptor's status.

//go:noinline
func writeBarrier() {}

func readBarrier() {}
