package main

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/watchlock/watchlock/internal/limits"
)

var errShortTTL = errors.New("--ttl must be at least " + limits.MinTTL.String())

// settleGrace checks a --grace that was given, and otherwise sets the default.
func settleGrace(grace *durationFlag, given bool, ttl time.Duration) error {
	if !given {
		grace.Duration = limits.DefaultGrace(ttl)
	}
	if grace.Duration == 0 || grace.Duration > limits.MaxGrace(ttl) {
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
	case parsed > limits.MaxDuration:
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
