package watchlock

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A ticket names a detached hold. Its text is
//
//	wl1.<checksum of the keys>.<milliseconds of minimum hold left>.<token in base64url>
type ticket struct {
	keys    string
	minHold time.Duration
	token   string
}

const ticketFormat = "wl1"

var (
	errTicketSpent   = fmt.Errorf("%w: the ticket was used already, or its lock expired or was revoked", ErrNotHeld)
	errTicketInDoubt = errors.New("another Resume came between, and Redis did not answer in full; try the ticket again")
)

// Detach ends the lease without releasing the lock, and returns a ticket with
// which any process can [Mutex.Resume] it within one TTL. The Mutex is unlocked
// locally. The ticket is printable ASCII and works once, so it is safe to deliver
// more than once.
//
// If ctx has ended already or the Manager is closed, the hold is left as it is.
// Otherwise Detach goes through, waiting at most five seconds for each key. After
// an error the hold is then over, and the lock frees within one TTL.
func (mu *Mutex) Detach(ctx context.Context) (ticket string, err error) {
	l, lease := mu.lock, mu.Lease()
	if err := l.check(ctx); err != nil {
		return "", l.wrap(err)
	}
	ok, lost := lease.giveUp(errDetached)
	if !ok {
		return "", l.wrap(ErrNotHeld)
	}
	unsettled := lease.unsettled()
	if err = lost; err == nil {
		// ctx may come from the lease, and so have ended with it just now.
		err = lease.swap(context.WithoutCancel(ctx), detachedPrefix+lease.token, l.ttl, errTaken)
	}
	if err != nil {
		_ = lease.releaseKeys(nil) // err says more
		return "", lease.finish(lost, err)
	}
	if unsettled {
		// A late acquire could queue the old token. Its release leaves the marker alone.
		for i := range lease.holds {
			lease.holds[i].abandon(func(answer) {})
		}
	}
	return newTicket(lease).String(), lease.finish(nil, nil)
}

// Resume takes over the lock that a ticket from [Mutex.Detach] stands for, with a
// new token and, under [WithFencing], a new fence. What was left of the minimum
// hold carries over; a maximum hold counts from now.
//
// It returns [ErrNotHeld] if the ticket is in use or spent, or its lock has
// expired. After any other error the ticket is made good again, in the background,
// and its lock may last for up to one TTL from this call.
func (mu *Mutex) Resume(ctx context.Context, ticket string) error {
	l := mu.lock
	if err := l.check(ctx); err != nil {
		return l.wrap(err)
	}
	t, err := parseTicket(ticket)
	if err == nil && t.keys != checksum(l.keys) {
		err = errors.New("the ticket is for other keys")
	}
	if err != nil {
		return l.wrap(fmt.Errorf("%w: %w", ErrNotHeld, err))
	}
	a := l.newAttempt(ctx, trying)
	a.ticket = &t
	_, err = a.acquire()
	return err
}

// checkTicket sees that a Resume's keys all have its marker, and takes none.
// Taking a key prolongs it, so a dead ticket would keep those that it has left.
func (a *attempt) checkTicket() error {
	if a.ticket == nil {
		return nil
	}
	marker := a.ticket.marker()
	return newLease(a.ctx, a.lock, marker).swap(a.ctx, marker, keepExpiry, errTicketSpent)
}

// swap puts marker in place of the lease's token on each key, for at least ttl.
// It returns gone if the token does not hold one of them.
func (l *Lease) swap(ctx context.Context, marker string, ttl time.Duration, gone error) error {
	a := l.lock.newAttempt(ctx, trying)
	defer a.stop()
	call := l.lock.acquireCall(ttl, "from", l.token)
	for i := range l.holds {
		got, err := a.ask(&l.holds[i], question{call: call, keys: l.holds[i].key.alone(), token: marker, swap: true})
		if err != nil {
			return err
		}
		if got.outcome != done {
			return gone
		}
	}
	return nil
}

// unsettled reports whether an acquire of the lease's token may have yet to land.
func (l *Lease) unsettled() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range l.holds {
		if slices.ContainsFunc(l.holds[i].claims, func(c claim) bool { return c.inFlight > 0 || c.unanswered }) {
			return true
		}
	}
	return false
}

func (t ticket) marker() string { return detachedPrefix + t.token }

func newTicket(lease *Lease) ticket {
	return ticket{checksum(lease.lock.keys), max(time.Until(lease.keepUntil), 0), lease.token}
}

func (t ticket) String() string {
	return strings.Join([]string{
		ticketFormat, t.keys, milliseconds(t.minHold), base64.RawURLEncoding.EncodeToString([]byte(t.token)),
	}, ".")
}

func parseTicket(text string) (ticket, error) {
	if fields := strings.Split(text, "."); len(fields) == 4 && fields[0] == ticketFormat {
		ms, msErr := strconv.ParseUint(fields[2], 10, 40)
		token, tokenErr := base64.RawURLEncoding.DecodeString(fields[3])
		if msErr == nil && tokenErr == nil {
			return ticket{fields[1], time.Duration(ms) * time.Millisecond, string(token)}, nil
		}
	}
	return ticket{}, errors.New("the text is not a ticket from Detach")
}

func checksum(keys []lockKey) string {
	sum := crc32.NewIEEE()
	for _, key := range keys {
		_, _ = fmt.Fprintf(sum, "%d:%s", len(key[0]), key[0]) // a hash accepts every write
	}
	return fmt.Sprintf("%08x", sum.Sum32())
}
