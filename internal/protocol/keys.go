package protocol

import "github.com/watchlock/watchlock/internal/keyname"

// Keys are the KEYS of acquire.lua: the lock's key, then its queue and its fence
// counter, as far as it has them.
type Keys []string

// Unqueued returns the Keys of a lock that has no helper keys.
func Unqueued(key string) Keys { return Keys{key} }

// Queued returns the Keys of a lock that has a queue, and perhaps a fence.
func Queued(key string, fenced bool) Keys {
	if fenced {
		return Keys{key, keyname.Queue(key), keyname.Fence(key)}
	}
	return Keys{key, keyname.Queue(key)}
}

// Lock returns the key that the user named.
func (k Keys) Lock() string { return k[0] }

// Alone leaves out the helper keys. A script with one key runs even while its slot migrates.
func (k Keys) Alone() Keys { return k[:1] }

// WithoutFence leaves out the fence counter, which only acquire.lua takes.
func (k Keys) WithoutFence() Keys { return k[:min(2, len(k))] }
