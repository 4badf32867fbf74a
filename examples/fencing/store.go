//go:build unix

package main

import (
	"context"
	"fmt"

	"github.com/redis/go-redis/v9"
)

// The comparison and the write must be one step. In SQL that is
//
//	UPDATE reports SET value = $2, fence = $1 WHERE id = $3 AND fence <= $1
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

// write stores value unless a later holder has written, and says what happened.
func (s store) write(ctx context.Context, fence int64, value string) (verdict string, err error) {
	switch highest, err := fencedWrite.Run(ctx, s.client, []string{s.key}, fence, value).Int64(); {
	case err != nil:
		return "", fmt.Errorf("writing to the store: %w", err)
	case highest > fence:
		return fmt.Sprintf("writes %q: REFUSED, as the store has seen fence %d", value, highest), nil
	default:
		return fmt.Sprintf("writes %q: accepted", value), nil
	}
}

func (s store) read(ctx context.Context) (string, error) {
	value, err := s.client.HGet(ctx, s.key, "value").Result()
	if err != nil {
		return "", fmt.Errorf("reading the store: %w", err)
	}
	return value, nil
}
