package protocol

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/google/uuid"
)

// NewChannel returns a channel name for one Manager's waiters.
func NewChannel() string { return reserved + uuid.NewString() }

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
