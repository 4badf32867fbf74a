package main

import (
	"errors"
	"fmt"
	"strings"
	"time"
)

// The library's own limits and default, repeated so that errors can name flags.
const (
	defaultTTL  = 20 * time.Second
	minTTL      = 10 * time.Millisecond
	maxDuration = 10 * 365 * 24 * time.Hour
)

var errShortTTL = errors.New("--ttl must be at least " + minTTL.String())

// settleGrace checks a --grace that was given, and otherwise sets the default.
func settleGrace(grace *durationFlag, given bool, ttl time.Duration) error {
	if !given {
		grace.Duration = ttl / 10
	}
	if grace.Duration == 0 || grace.Duration > ttl/2 {
		return fmt.Errorf("--grace must be positive, and at most half the TTL of %v", ttl)
	}
	return nil
}

// A durationFlag takes "30s" or, as flock(1) does, bare seconds.
type durationFlag struct{ time.Duration }

func (d *durationFlag) Set(text string) error {
	if strings.Trim(text, "+-.0123456789") == "" {
		text += "s"
	}
	parsed, err := time.ParseDuration(text)
	switch {
	case err != nil:
		return errors.New("write seconds, as in 2.5, or a duration, as in 1m30s")
	case parsed < 0:
		return errors.New("it must not be negative")
	case parsed > maxDuration:
		return errors.New("the most is ten years")
	}
	d.Duration = parsed
	return nil
}

func (d *durationFlag) Type() string { return "duration" }

func (d *durationFlag) String() string {
	if d.Duration == 0 {
		return "0" // which the help knows not to print as a default
	}
	return d.Duration.String()
}
