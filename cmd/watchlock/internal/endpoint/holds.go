package endpoint

import (
	"context"
	"errors"

	"github.com/redis/go-redis/v9"
)

// Holds reports whether token holds key, on a majority if there is a quorum.
// Unlike Inspect, it needs no right that locking does not.
func (d *Deployment) Holds(ctx context.Context, key, token string) (bool, error) {
	type answer struct {
		held bool
		err  error
	}
	answers := make(chan answer, len(d.Clients))
	for _, client := range d.Clients {
		go func() { // it ends within the client's timeouts
			held, err := holds(ctx, client, key, token)
			answers <- answer{held, err}
		}()
	}
	majority, yes, no := len(d.Clients)/2+1, 0, 0
	var failure error
	for range d.Clients {
		switch a := <-answers; {
		case a.err != nil:
			failure = a.err
		case a.held:
			yes++
		default:
			no++
		}
		if yes >= majority || len(d.Clients)-no < majority {
			return yes >= majority, nil
		}
	}
	return false, failure
}

// holdsScript knows the two forms of a lock: a string that is the token, and a
// sorted set of tokens scored by expiry. Being a script, it runs on the primary.
const holdsScript = `
local kind = redis.call('TYPE', KEYS[1]).ok
if kind == 'string' then return redis.call('GET', KEYS[1]) == ARGV[1] end
if kind ~= 'zset' then return false end
local time = redis.call('TIME')
return tonumber(redis.call('ZSCORE', KEYS[1], ARGV[1]) or 0) >= time[1] * 1000 + math.floor(time[2] / 1000)`

func holds(ctx context.Context, client redis.UniversalClient, key, token string) (bool, error) {
	held, err := client.Eval(ctx, holdsScript, []string{key}, token).Bool()
	if errors.Is(err, redis.Nil) { // Lua's false
		return false, nil
	}
	return held, err
}
