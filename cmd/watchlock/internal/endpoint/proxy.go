package endpoint

import (
	"context"

	"github.com/redis/go-redis/v9"
)

// newProxyClient returns a client that sends none of the greetings, HELLO and
// CLIENT SETINFO, at which twemproxy hangs up.
func newProxyClient(options redis.Options) *redis.Client {
	options.Protocol, options.DisableIdentity = 2, true
	client := redis.NewClient(&options)
	client.AddHook(withoutHello{})
	return client
}

// AnswersAsProxy reports whether a server that a plain URL has failed to reach
// would answer under a redis+proxy URL.
func (e Endpoint) AnswersAsProxy(ctx context.Context) bool {
	if e.Topology != Single {
		return false
	}
	client := newProxyClient(*e.single)
	defer client.Close()
	return client.Ping(ctx).Err() == nil
}

// withoutHello is a hook, since go-redis has no option to leave HELLO out.
type withoutHello struct{}

func (withoutHello) ProcessHook(send redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if cmd.Name() != "hello" {
			return send(ctx, cmd)
		}
		return redis.Nil // any error reply makes go-redis fall back on AUTH
	}
}

func (withoutHello) DialHook(dial redis.DialHook) redis.DialHook { return dial }

func (withoutHello) ProcessPipelineHook(send redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return send
}
