// Package hostfault holds the tests of package roce on real links while the
// host misbehaves: full buffers, interfaces and next hops that change, peers
// that die or stall, congestion marks, and flows spread over several queues.
// They need root. It has no code of its own.
package hostfault
