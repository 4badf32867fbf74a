package batch

import (
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

func TestReadOnlyIsResentUntilANewConnectionHasAnswered(t *testing.T) {
	for _, reply := range []string{
		"READONLY You can't write against a read only replica. script: 0a, on @user_script:1.",
		"ERR Error running script (call to f_0a): @user_script:1: @user_script: 1: -READONLY You can't write against a read only replica.",
	} {
		inBubble(t, func(f *fake) {
			f.fillPool(f.connect())
			f.when(f.oldConnections(), refusal(reply))
			result := f.do(plain, "key")
			f.check(result.Err == nil && !result.Unseen && f.scriptCalls() == redis.DefaultPipelinePoolSize+1, "got %+v in %d calls", result, f.scriptCalls())

			f.when(names("replica"), refusal(reply))
			result = f.do(plain, "replica")
			f.check(result.Err != nil && !result.Unseen && len(f.seen(names("replica"))) == 2, "got %+v in %d calls", result, len(f.seen(names("replica"))))
		})
	}
}

func TestSilentConnectionsCostOneTryInAll(t *testing.T) {
	inBubble(t, func(f *fake) {
		f.fillPool(f.connect())
		f.when(f.oldConnections(), silence)
		f.check(f.do(plain, "key").Unanswered && f.scriptCalls() == 1, "a request that is not urgent was resent")
		f.succeedsWithin(2*latency, plain)
	})
}

func TestBrokenConnectionsCostOneTryInAll(t *testing.T) {
	inBubble(t, func(f *fake) {
		f.fillPool(f.connect())
		f.when(f.oldConnections(), "not a reply\r\n")
		f.check(f.do(plain, "key").Unanswered, "a broken connection answered")
		time.Sleep(2 * latency)
		f.succeedsWithin(2*latency, plain)
	})
}

func TestASweepKeepsGoodConnections(t *testing.T) {
	inBubble(t, func(f *fake) {
		client := f.connect()
		f.fillPool(client)
		f.when(names("slow"), silence)
		f.do(plain, "slow")
		time.Sleep(timeout)
		f.check(idleConnections(client) == redis.DefaultPipelinePoolSize-1, "%d connections are left", idleConnections(client))
	})
}
