package protocol

import (
	"fmt"
	"hash/fnv"
	"strconv"
	"strings"
	"time"

	"github.com/google/uuid"
)

// NewChannel returns a channel name for one Manager's waiters and watches.
func NewChannel() string { return reserved + uuid.NewString() }

// ShardChannel returns a Manager's channel for the cluster slot that tag, a number,
// hashes to. The scripts know it by its form.
func ShardChannel(channel, tag string) string { return channel + ":{" + tag + "}" }

// EvictionChannel is where every holder hears of evictions.
const EvictionChannel = reserved + "evictions"

// A Hint stands for a token in a message that others may read. Two tokens can
// share one, so a holder that hears its own only renews, to learn the truth.
type Hint uint64

// HintOf returns the 64-bit FNV-1a hash of token.
func HintOf(token string) Hint {
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(token)) // a hash accepts every write
	return Hint(hash.Sum64())
}

func (h Hint) String() string { return strconv.FormatUint(uint64(h), 16) }

// ParseEviction reads "evicted HINT", and reports false for any other message.
func ParseEviction(text string) (Hint, bool) {
	digits, ok := strings.CutPrefix(text, "evicted ")
	if !ok {
		return 0, false
	}
	hint, err := strconv.ParseUint(digits, 16, 64)
	return Hint(hint), err == nil
}

// ParseChange reads "changed KEY", and reports false for any other message.
func ParseChange(text string) (key string, ok bool) { return strings.CutPrefix(text, "changed ") }

// An Echo is stored with a place in the queue, and comes back in the messages for
// it. It names the request that last refreshed the place, which need not be the
// last one sent: that one may never have arrived.
type Echo struct {
	Waiter   int64
	Stamp    time.Duration // when the request was sent, by the waiter's own clock
	PlaceTTL time.Duration // how long it asked the place to last
}

func (e Echo) String() string {
	return strconv.FormatInt(e.Waiter, 10) + ":" + strconv.FormatInt(int64(e.Stamp), 10) + ":" + strconv.FormatInt(int64(e.PlaceTTL), 10)
}

// A Message is what a script publishes for a waiter.
type Message struct {
	Echo
	Granted bool // the waiter was given the lock; otherwise it should ask again
	// Lasts is how long a granted key stays, at least, from the echoed request's sending.
	Lasts time.Duration
}

// ParseMessage reads "retry ECHO", "granted ECHO" or "granted ECHO SHORT_MS", where
// SHORT_MS is how much sooner than the place the grant ends.
func ParseMessage(text string) (Message, error) {
	news, rest, _ := strings.Cut(text, " ")
	note, short, shortened := strings.Cut(rest, " ")
	// A script that knows nothing of windows echoes ours, and grants the whole place.
	note, _, _ = strings.Cut(note, ";")
	waiter, rest, _ := strings.Cut(note, ":")
	stamp, placeTTL, _ := strings.Cut(rest, ":")
	if !shortened {
		short = "0"
	}

	valid := news == "granted" || news == "retry"
	number := func(text string) int64 {
		n, err := strconv.ParseUint(text, 10, 63)
		valid = valid && err == nil
		return int64(n)
	}
	m := Message{Granted: news == "granted", Echo: Echo{number(waiter), time.Duration(number(stamp)), time.Duration(number(placeTTL))}}
	m.Lasts = m.PlaceTTL - duration(number(short))
	if !valid {
		return Message{}, fmt.Errorf("unexpected message %.200q", text)
	}
	return m, nil
}
