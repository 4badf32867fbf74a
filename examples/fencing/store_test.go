//go:build unix

package main

import (
	"errors"
	"testing"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
)

func TestStoreFailsAWriteWithNoFenceOrAnEarlierOne(t *testing.T) {
	client := redis.NewClient(&redis.Options{Addr: miniredis.RunT(t).Addr()})
	defer client.Close()
	report, ctx := newStore(client, "job"), t.Context()

	if err := report.write(ctx, 0, "unfenced"); err == nil {
		t.Error("a fence of 0 was accepted")
	}
	if err := errors.Join(report.write(ctx, 2, "draft"), report.write(ctx, 2, "final")); err != nil {
		t.Fatal(err)
	}
	if err := report.write(ctx, 1, "stale"); !errors.Is(err, errRefused) {
		t.Errorf("an earlier fence got %v", err)
	}
	if value, err := report.read(ctx); value != "final" {
		t.Errorf("the store has %q, %v", value, err)
	}
}
