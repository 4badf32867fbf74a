// Package claim follows one token on one key, on one server or on a quorum, from
// its first acquire until it is surely gone again.
//
// A [Claim] sends each request to every server, and reports what the replies add
// up to. It remembers what each server may know of the token, so that dropping it
// leaves nothing behind, even when an acquire lands after the release.
//
// Nothing here blocks, except [Servers.Wait] and a request that is sent inline.
// Callbacks run on any goroutine, the caller's included, with no mutex held, and
// must not block either.
package claim
