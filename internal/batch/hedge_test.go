package batch

import (
	"context"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

// A pipelineHook runs before each of a client's pipelines, and can fail it.
type pipelineHook func() error

func (pipelineHook) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (pipelineHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (h pipelineHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if err := h(); err != nil {
			for _, cmd := range cmds {
				cmd.SetErr(err)
			}
			return err
		}
		return next(ctx, cmds)
	}
}

func slowPool() error {
	time.Sleep(timeout * 7 / 8)
	return nil
}

func TestOverdueRenewalsAreHedgedAndFreeTheirLane(t *testing.T) {
	inBubble(t, func(f *fake) {
		f.connect().AddHook(pipelineHook(slowPool))
		for range 3 * maxBatches {
			f.succeedsWithin(overdue+2*latency, renewal)
		}
		time.Sleep(2 * timeout) // for the late replies, which must be dropped
	})
}

func TestARenewalThatFindsThePoolFullIsHedgedAtOnce(t *testing.T) {
	inBubble(t, func(f *fake) {
		f.connect().AddHook(pipelineHook(func() error { return redis.ErrPoolExhausted }))
		f.succeedsWithin(2*latency, renewal)
		f.check(f.do(plain, "key").Err != nil, "a request that is not urgent went around the user's client")
	})
}

func TestARefusalOnTheHedgeIsIgnored(t *testing.T) {
	inBubble(t, func(f *fake) {
		f.connect().AddHook(pipelineHook(slowPool))
		f.when(func(c received) bool { return c.runsScript() && c.conn == 1 }, ":0\r\n")
		f.succeedsWithin(2*timeout, &Call{Script: script, Timeout: 2 * timeout, Urgent: true})
		f.check(f.scriptCalls() == 2, "%d script calls", f.scriptCalls())
	})
}

func TestASlowLinkIsNotHedgedForLong(t *testing.T) {
	inBubble(t, func(f *fake) {
		f.delay = 2 * overdue
		f.connect()
		for range 3 {
			f.do(renewal, "early")
		}
		for range 10 {
			f.do(renewal, "later")
		}
		time.Sleep(timeout)
		f.check(len(f.seen(names("later"))) == 10, "10 renewals took %d calls", len(f.seen(names("later"))))
	})
}
