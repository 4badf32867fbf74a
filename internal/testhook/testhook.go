// Package testhook lets package watchlocktest reach into a Manager, without the
// public API growing a way to do so.
package testhook

import "io"

// LoseLease ends, with ErrLost, the lease that has token, if the Manager has one.
// Package watchlock sets it; the type is io.Closer because importing that
// package here would be a cycle.
var LoseLease func(manager io.Closer, token string)
