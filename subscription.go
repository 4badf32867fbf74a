package watchlock

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock/internal/backoff"
	"github.com/watchlock/watchlock/internal/batch"
)

const (
	// After this much silence the subscription is pinged, and after as much
	// again it is replaced. go-redis's own check never waits for the answer.
	subscriptionSilence = 2 * time.Second
	// A user without channel rights rarely gains them, and waits well by polling.
	resubscribeAfterRefusal = 30 * time.Second
)

// listen keeps one subscription open for as long as the Manager has waiters.
func (wl *waitlist) listen() {
	life := wl.manager.life
	for pause := (backoff.Backoff{Limit: time.Second}); wl.keepListening(); {
		opened := time.Now()
		err := wl.subscribe(life)
		if err == nil {
			continue
		}
		if time.Since(opened) > subscriptionSilence {
			pause.Reset()
		}
		delay := pause.Next()
		if batch.Permanent(err) {
			delay = resubscribeAfterRefusal
		}
		select {
		case <-time.After(delay):
		case <-life.Done():
		}
	}
}

// keepListening reports false, and leaves it to the next waiter to start
// listening again, when there is nobody to listen for.
func (wl *waitlist) keepListening() bool {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	wl.listening = len(wl.waiters) > 0 && !wl.manager.closed()
	return wl.listening
}

func (wl *waitlist) idle() bool {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	return len(wl.waiters) == 0
}

// subscribe delivers messages until the subscription fails, or is idle and quiet.
func (wl *waitlist) subscribe(life context.Context) error {
	pubsub := batch.Bounded(wl.manager.servers[0].Client(), subscriptionSilence).Subscribe(life)
	hangUp := func() { _ = pubsub.Close() } // a second Close fails, harmlessly
	defer hangUp()
	defer context.AfterFunc(life, hangUp)()

	// Every cluster node hears every message. Connecting before the channel is
	// named picks a node at random, so a frozen one is not tried for ever.
	if err := pubsub.Ping(life); err != nil {
		return err
	}
	if err := pubsub.Subscribe(life, wl.channel); err != nil {
		return err
	}
	for pinged := false; ; {
		received, err := pubsub.ReceiveTimeout(life, subscriptionSilence)
		silent := errors.Is(err, os.ErrDeadlineExceeded)
		switch {
		case silent && wl.idle():
			return nil
		case silent && !pinged:
			err = pubsub.Ping(life)
		}
		if err != nil {
			return err
		}
		pinged = silent

		switch received := received.(type) {
		case *redis.Message:
			wl.deliver(received.Payload)
		case *redis.Subscription: // the only proof that it is live
			wl.promptAll()
		}
	}
}
