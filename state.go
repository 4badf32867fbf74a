package watchlock

import (
	"strconv"
	"strings"
	"time"
)

// A State describes a lock at one moment.
type State struct {
	Key     string
	Kind    Kind
	Size    int           // a semaphore's permits
	TTL     time.Duration // until the key expires; negative if it never does
	Holders []Holder
	Waiters []Holder // in the order in which they will be served
}

// A Kind says what is at a key.
type Kind string

// The kinds of lock. Later releases may add more.
const (
	KindFree      Kind = "free"
	KindMutex     Kind = "mutex" // also a writer, or one key of several
	KindReaders   Kind = "readers"
	KindSemaphore Kind = "semaphore"
	// KindForeign is another library's lock, a mutex under [WithTokenFunc], or
	// ordinary data. A string of up to a kilobyte shows as a holder's token.
	KindForeign Kind = "foreign"
)

// A Holder is one who holds a lock, or waits for it.
type Holder struct {
	Token  string    // what [Manager.Release] and [Manager.Revoke] take
	Label  string    // empty for a foreign token
	Asked  time.Time // by the asker's clock; zero for a foreign token
	Status Status
	Weight int           // a semaphore's permits, and otherwise 1
	TTL    time.Duration // until the hold, or the place in the queue, lapses
}

// A Status says how a [Holder] stands.
type Status string

// The statuses. Later releases may add more.
const (
	StatusHolding  Status = "holding"
	StatusWaiting  Status = "waiting"
	StatusRevoked  Status = "revoked"  // evicted, but yet to unlock or lapse
	StatusDetached Status = "detached" // awaiting [Mutex.Resume]
	StatusCooling  Status = "cooling"  // unlocked, but within its minimum hold
)

// The members of a shared lock that are not holders, as the scripts name them.
const (
	sizeMember   = reservedPrefix + "size"
	weightPrefix = reservedPrefix + "weight:"
)

// readState interprets the reply of inspect.lua.
func readState(key string, reply any) State {
	var fields [5]any
	list, _ := reply.([]any)
	copy(fields[:], list)
	keyType, _ := fields[0].(string)
	ttl, _ := fields[1].(int64)
	now, _ := fields[2].(int64)
	content := texts(fields[3])

	s := State{Key: key, Kind: KindForeign, TTL: time.Duration(ttl) * time.Millisecond}
	switch {
	case keyType == "none":
		s.Kind, s.TTL = KindFree, 0
	case keyType == "string" && len(content) == 1:
		holder, ours := readHolder(content[0], 1, s.TTL)
		if s.Holders = []Holder{holder}; ours && ttl >= 0 {
			s.Kind = KindMutex
		}
	case len(content) > 0:
		s.readShares(content, now)
	}
	for _, place := range texts(fields[4]) {
		// expiry size weight channel note token
		if parts := strings.SplitN(place, " ", 6); len(parts) == 6 && number(parts[0]) > now {
			waiter, _ := readHolder(parts[5], number(parts[2]), time.Duration(number(parts[0])-now)*time.Millisecond)
			waiter.Status = StatusWaiting
			s.Waiters = append(s.Waiters, waiter)
		}
	}
	return s
}

func (s *State) readShares(content []string, now int64) {
	scores := map[string]int64{}
	for i := 0; i+1 < len(content); i += 2 {
		// Members come by rising score, so the negated numbers come first.
		member, score := content[i], number(content[i+1])
		if scores[member] = score; score >= now {
			holder, _ := readHolder(member, max(-scores[weightPrefix+member], 1), time.Duration(score-now)*time.Millisecond)
			s.Holders = append(s.Holders, holder)
		}
	}
	s.Kind, s.Size = KindReaders, int(-scores[sizeMember])
	if s.Size > 0 {
		s.Kind = KindSemaphore
	}
}

// readHolder also reports whether stored is a token or marker in our own format.
func readHolder(stored string, weight int64, ttl time.Duration) (h Holder, ours bool) {
	h = Holder{Status: StatusHolding, Weight: int(weight), TTL: ttl}
	var revoked bool
	h.Token, revoked = strings.CutPrefix(stored, revokedPrefix)
	token := h.Token
	if inner, ok := strings.CutPrefix(token, detachedPrefix); ok {
		token, h.Status = inner, StatusDetached
	} else if inner, ok := strings.CutPrefix(token, coolingPrefix); ok {
		token, h.Status = inner, StatusCooling
	}
	if revoked {
		h.Status = StatusRevoked
	}
	h.Asked, h.Label, ours = parseToken(token)
	return h, ours
}

func texts(reply any) []string {
	list, _ := reply.([]any)
	result := make([]string, len(list))
	for i, item := range list {
		result[i], _ = item.(string)
	}
	return result
}

// number reads a whole number as Redis prints a score, or returns 0.
func number(text string) int64 {
	n, _ := strconv.ParseFloat(text, 64)
	return int64(n)
}
