package backoff_test

import (
	"slices"
	"testing"
	"time"

	"github.com/watchlock/watchlock/internal/backoff"
)

// fixChance makes every random choice the least or the greatest that it can be.
func fixChance(t *testing.T, greatest bool) {
	random := backoff.Random
	t.Cleanup(func() { backoff.Random = random })
	backoff.Random = func(limit time.Duration) time.Duration {
		if greatest {
			return limit - 1
		}
		return 0
	}
}

func requirePauses(t *testing.T, b *backoff.Backoff, milliseconds ...float64) {
	t.Helper()
	var got []float64
	for range milliseconds {
		got = append(got, float64(b.Next())/float64(time.Millisecond))
	}
	if !slices.Equal(got, milliseconds) {
		t.Fatalf("the pauses are %v ms, want %v", got, milliseconds)
	}
}

func TestPausesDoubleUpToTheLimitAndStartOverAfterReset(t *testing.T) {
	fixChance(t, true)
	b := &backoff.Backoff{Limit: 50 * time.Millisecond}
	requirePauses(t, b, 5, 10, 20, 40, 50, 50)
	b.Reset()
	requirePauses(t, b, 5, 10)
}

func TestChanceTakesAtMostHalfOfAPause(t *testing.T) {
	fixChance(t, false)
	requirePauses(t, &backoff.Backoff{Limit: 50 * time.Millisecond}, 2.5, 5, 10, 20, 25, 25)
}

func TestNoPauseExceedsItsLimitHoweverSmallOrLarge(t *testing.T) {
	for _, limit := range []time.Duration{0, 1, time.Millisecond, 10 * 365 * 24 * time.Hour} {
		b := backoff.Backoff{Limit: limit}
		for range 200 { // enough doublings to overflow
			if pause := b.Next(); pause < 0 || pause > limit {
				t.Fatalf("a pause of %v, with a limit of %v", pause, limit)
			}
		}
	}
}

func TestTwoClientsDoNotPauseInStep(t *testing.T) {
	a, b := backoff.Backoff{Limit: time.Second}, backoff.Backoff{Limit: time.Second}
	for range 10 {
		if a.Next() != b.Next() {
			return
		}
	}
	t.Fatal("ten pauses in a row were the same")
}
