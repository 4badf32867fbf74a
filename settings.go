package watchlock

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/watchlock/watchlock/internal/batch"
)

const (
	defaultTTL  = 20 * time.Second
	minTTL      = 10 * time.Millisecond
	maxDuration = 10 * 365 * 24 * time.Hour // keeps sums of durations from overflowing
)

// settings are options that have been checked. They never change, so locks share them.
type settings struct {
	options
	err error // why no lock with these settings can be taken

	plainAcquire, plainRelease, extend *batch.Call // the usual calls, made once
}

func defaultOptions() options {
	host, _ := os.Hostname() // the label is only a courtesy to operators
	return options{ttl: defaultTTL, poll: time.Second, label: host + ":" + strconv.Itoa(os.Getpid())}
}

func (m *Manager) newSettings(base options, opts []Option) *settings {
	s := &settings{options: base}
	for _, apply := range opts {
		if apply == nil {
			s.nilOption = true
		} else {
			apply(&s.options)
		}
	}
	if !s.graceSet {
		s.grace = s.ttl / 10
	}
	s.err = errors.Join(s.check(), m.checkSupport(s))
	s.plainAcquire, s.plainRelease, s.extend = s.acquireCall(s.ttl), s.releaseCall(), s.extendCall()
	return s
}

func (s *settings) check() error {
	err := errors.Join(
		checkDuration("WithTTL", s.ttl, minTTL),
		checkDuration("WithPollInterval", s.poll, time.Millisecond))
	if s.minHold != 0 {
		err = errors.Join(err, checkDuration("WithMinHold", s.minHold, time.Millisecond))
	}
	if s.maxHold != 0 {
		err = errors.Join(err, checkDuration("WithMaxHold", s.maxHold, time.Millisecond))
	}
	switch {
	case err != nil:
		return err
	case s.nilOption:
		return errors.New("an Option is nil")
	case s.grace <= 0:
		return fmt.Errorf("WithGrace(%v): the grace must be positive, or the holder would not hear first", s.grace)
	case s.fixed && s.grace >= s.ttl:
		return fmt.Errorf("WithGrace(%v): the grace must be shorter than the TTL of %v", s.grace, s.ttl)
	case !s.fixed && s.grace > s.ttl/2:
		return fmt.Errorf("WithGrace(%v): a grace above half the TTL of %v leaves no time to renew", s.grace, s.ttl)
	case s.replicas < 0:
		return fmt.Errorf("WithReplicas(%d): the number must not be negative", s.replicas)
	case len(s.label) > maxLabelBytes:
		return fmt.Errorf("WithLabel: the label has %d bytes, and the most is %d", len(s.label), maxLabelBytes)
	case slices.ContainsFunc(s.observers, func(o Observer) bool { return o == nil }):
		return errors.New("WithObserver: the observer is nil")
	}
	return nil
}

func checkDuration(option string, d, least time.Duration) error {
	switch {
	case d < least:
		return fmt.Errorf("%s(%v): the least is %v; a bare number counts nanoseconds, so write 30*time.Second", option, d, least)
	case d > maxDuration:
		return fmt.Errorf("%s(%v): the most is ten years", option, d)
	}
	return nil
}

// validity is how long a lease lasts from the sending of its acquire or renewal.
func (s *settings) validity() time.Duration { return s.ttl - s.grace }

func (s *settings) renewEvery() time.Duration { return s.ttl / 3 }

// renewAgainAfter is how long a renewal may go without success before another
// is sent, whether it failed or is stuck on a dead connection.
func (s *settings) renewAgainAfter() time.Duration { return min(s.ttl/10, time.Second) }

// requestTimeout bounds one request, leaving time to send it again within the TTL.
func (s *settings) requestTimeout() time.Duration {
	return min(max(s.ttl/2, 500*time.Millisecond), 2*time.Second)
}

// patience bounds a call that does not wait for a holder. It covers a request
// that times out and the one sent in its place.
func (s *settings) patience() time.Duration {
	return min(max(s.ttl, 2*time.Second), 5*time.Second)
}

// linger is how long a call that asks only once waits for a quorum's slow servers to break a tie.
func (s *settings) linger() time.Duration { return s.requestTimeout() / 2 }

// mustConfirm reports whether a hand-off only reserves the key, because it
// neither sets the full TTL, nor mints a fence, nor waits for replicas.
func (s *settings) mustConfirm() bool {
	return s.fencing || s.replicas > 0 || s.minHold > 0 || s.fixed
}

// placeTTL is how long a place in the queue lasts without a refresh.
func (s *settings) placeTTL() time.Duration {
	if s.mustConfirm() {
		return min(s.ttl, defaultTTL) // a long fixed lease need not make a dead waiter long
	}
	return s.ttl
}
