package main

import (
	"context"
	"math"
	"time"

	"github.com/bsm/redislock"
	"github.com/go-redsync/redsync/v4"
	"github.com/go-redsync/redsync/v4/redis/goredis/v9"
	"github.com/redis/rueidis"
	"github.com/redis/rueidis/rueidislock"

	"github.com/watchlock/watchlock"
)

// retryEvery is how often the peers that poll do so. Their defaults are slower.
const retryEvery = 10 * time.Millisecond

// A library connects clients. They last until the trial's process ends.
type library struct {
	name    string
	connect func(at endpoint, ttl time.Duration) (client, error)
}

// A client has connections of its own, and makes a mutex for a key.
type client func(key string) mutex

// A mutex is used by one goroutine at a time.
type mutex interface {
	Lock(context.Context) error
	Unlock(context.Context) error
}

// A renewedMutex tells its holder of a loss.
type renewedMutex interface {
	mutex
	heldContext() context.Context
}

var watchlockLibrary = library{"watchlock", func(at endpoint, ttl time.Duration) (client, error) {
	at.PoolSize = 0 // only the peers need a connection for each goroutine
	locks := watchlock.New(at.client(), watchlock.WithTTL(ttl))
	return func(key string) mutex { return watchlockMutex{locks.Mutex(key)} }, nil
}}

type watchlockMutex struct{ *watchlock.Mutex }

func (m watchlockMutex) heldContext() context.Context { return m.Lease().Context() }

var redsyncLibrary = library{"redsync", func(at endpoint, ttl time.Duration) (client, error) {
	locks := redsync.New(goredis.NewPool(at.client()))
	return func(key string) mutex {
		return redsyncMutex{locks.NewMutex(key,
			redsync.WithExpiry(ttl), redsync.WithTries(math.MaxInt), redsync.WithRetryDelay(retryEvery))}
	}, nil
}}

type redsyncMutex struct{ mutex *redsync.Mutex }

func (m redsyncMutex) Lock(ctx context.Context) error { return m.mutex.LockContext(ctx) }

func (m redsyncMutex) Unlock(ctx context.Context) error {
	_, err := m.mutex.UnlockContext(ctx)
	return err
}

var redislockLibrary = library{"redislock", func(at endpoint, ttl time.Duration) (client, error) {
	locks := redislock.New(at.client())
	options := &redislock.Options{RetryStrategy: redislock.LinearBackoff(retryEvery)}
	return func(key string) mutex { return &redislockMutex{locks: locks, key: key, ttl: ttl, options: options} }, nil
}}

type redislockMutex struct {
	locks   *redislock.Client
	key     string
	ttl     time.Duration
	options *redislock.Options
	held    *redislock.Lock
}

func (m *redislockMutex) Lock(ctx context.Context) (err error) {
	m.held, err = m.locks.Obtain(ctx, m.key, m.ttl, m.options)
	return err
}

func (m *redislockMutex) Unlock(ctx context.Context) error { return m.held.Release(ctx) }

var rueidislockLibrary = library{"rueidislock", func(at endpoint, ttl time.Duration) (client, error) {
	locks, err := rueidislock.NewLocker(rueidislock.LockerOption{
		ClientOption: rueidis.ClientOption{InitAddress: at.Addrs},
		KeyValidity:  ttl, KeyMajority: 1, NoLoopTracking: true,
		TryNextAfter: patience, // with one key there is no next, and the default of 20 ms fails under load
	})
	return func(key string) mutex { return &rueidislockMutex{locks: locks, key: key} }, err
}}

type rueidislockMutex struct {
	locks   rueidislock.Locker
	key     string
	held    context.Context
	release context.CancelFunc // returns once the key is deleted
}

func (m *rueidislockMutex) Lock(ctx context.Context) (err error) {
	m.held, m.release, err = m.locks.WithContext(ctx, m.key)
	return err
}

func (m *rueidislockMutex) Unlock(context.Context) error {
	m.release()
	return nil
}

func (m *rueidislockMutex) heldContext() context.Context { return m.held }
