//go:build unix

package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/redis/go-redis/v9"
)

var errRefused = errors.New("REFUSED")

// The comparison and the write must be one step. That is enough for a value that
// does not depend on the last one. A holder that reads first must raise the fence
// as it reads, as docs/recipes.md does in SQL.
//
// The expiry only tidies up after the example: a real store keeps its fence.
var fencedWrite = redis.NewScript(`
local highest = redis.call('HGET', KEYS[1], 'fence')
if highest and tonumber(highest) > tonumber(ARGV[1]) then
	return highest
end
redis.call('HSET', KEYS[1], 'fence', ARGV[1], 'value', ARGV[2])
redis.call('EXPIRE', KEYS[1], 60)
return ARGV[1]`)

// A store keeps one value, and knows nothing of locks but the highest fence that
// it has seen. It stands for any database, and is in Redis only as that is at hand.
type store struct {
	client *redis.Client
	key    string
}

func newStore(client *redis.Client, lockKey string) store {
	return store{client: client, key: lockKey + ":report"}
}

// write stores value, or returns errRefused if a later holder has written.
func (s store) write(ctx context.Context, fence int64, value string) error {
	if fence <= 0 { // all holders would have the same one, and none would be refused
		return errors.New("the lock has no fence: it needs WithFencing")
	}
	highest, err := fencedWrite.Run(ctx, s.client, []string{s.key}, fence, value).Int64()
	if err != nil {
		return fmt.Errorf("writing to the store: %w", err)
	}
	if highest > fence {
		return fmt.Errorf("%w, as the store has seen fence %d", errRefused, highest)
	}
	return nil
}

func (s store) read(ctx context.Context) (string, error) {
	value, err := s.client.HGet(ctx, s.key, "value").Result()
	if err != nil {
		return "", fmt.Errorf("reading the store: %w", err)
	}
	return value, nil
}
