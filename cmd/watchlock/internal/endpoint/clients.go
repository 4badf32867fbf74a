package endpoint

import (
	"context"
	"net"

	"github.com/redis/go-redis/v9"
)

func (e Endpoint) newClient() redis.UniversalClient {
	switch e.Topology {
	case Cluster:
		return redis.NewClusterClient(e.cluster)
	case Sentinel:
		return redis.NewFailoverClient(e.sentinel)
	case Proxy:
		return newProxyClient(*e.single)
	}
	return redis.NewClient(e.single)
}

// NewNodeClient returns a client for one data server of the endpoint, such as a
// replica, with the endpoint's user and TLS settings.
func (e Endpoint) NewNodeClient(addr string) *redis.Client {
	o := oneTryOptions(addr)
	switch e.Topology {
	case Cluster:
		o.Username, o.Password, o.TLSConfig = e.cluster.Username, e.cluster.Password, e.cluster.TLSConfig
	case Sentinel:
		o.Username, o.Password, o.TLSConfig = e.sentinel.Username, e.sentinel.Password, e.sentinel.TLSConfig
	default:
		o.Username, o.Password, o.TLSConfig = e.single.Username, e.single.Password, e.single.TLSConfig
	}
	return redis.NewClient(o)
}

// SentinelReplicas returns the replicas that the first sentinel to answer knows.
func (e Endpoint) SentinelReplicas(ctx context.Context) (addrs []string) {
	for _, addr := range e.sentinel.SentinelAddrs {
		o := oneTryOptions(addr)
		o.Username, o.Password, o.TLSConfig = e.sentinel.SentinelUsername, e.sentinel.SentinelPassword, e.sentinel.TLSConfig
		watcher := redis.NewSentinelClient(o)
		replicas, err := watcher.Replicas(ctx, e.sentinel.MasterName).Result()
		if _ = watcher.Close(); err != nil {
			continue
		}
		for _, replica := range replicas {
			addrs = append(addrs, net.JoinHostPort(replica["ip"], replica["port"]))
		}
		break
	}
	return addrs
}

func oneTryOptions(addr string) *redis.Options {
	return &redis.Options{
		Addr: addr, DialTimeout: ioTimeout, ReadTimeout: ioTimeout,
		DialerRetries: 1, MaxRetries: -1, ContextTimeoutEnabled: true,
	}
}
