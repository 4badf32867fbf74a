// Package demoredis gives the examples a Redis: the one at REDIS_URL, or else an
// embedded one, so that they run with nothing installed.
package demoredis

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
)

var errBadURL = errors.New("REDIS_URL must look like redis://[user:password@]host:port[/db], with the password percent-encoded")

// A Server is the Redis that an example uses.
type Server struct {
	Client *redis.Client
	URL    string // for a child process; never print it, as it may hold a password

	embedded *miniredis.Miniredis
}

// Quiet stops go-redis from logging each failed dial, which would bury the one
// error that matters. It affects the whole process, so call it first in main.
func Quiet() { logging.Disable() }

// Open returns the server at url, which is the value of REDIS_URL, or starts one
// on loopback if url is empty. It tells out which, and does not connect.
func Open(out io.Writer, url string) (*Server, error) {
	if url == "" {
		return startEmbedded(out)
	}
	options, err := redis.ParseURL(url)
	// The parser's own error can repeat the password, and a bare # in one
	// makes its first part pass for the address.
	if err != nil || strings.Contains(url, "#") {
		return nil, errBadURL
	}
	// The library resends by itself, and the client's own retries would outlast
	// an example's short TTL before naming the cause.
	options.MaxRetries, options.DialerRetries = -1, 1
	fmt.Fprintf(out, "Using Redis at %s, from REDIS_URL.\n", options.Addr)
	return &Server{Client: redis.NewClient(options), URL: url}, nil
}

func startEmbedded(out io.Writer) (*Server, error) {
	embedded, err := miniredis.Run()
	if err != nil {
		return nil, fmt.Errorf("starting an embedded server: %w", err)
	}
	embedded.ClockTTL(true)
	fmt.Fprintln(out, "Using an embedded server; set REDIS_URL for a real one.")
	client := redis.NewClient(&redis.Options{Addr: embedded.Addr()})
	return &Server{Client: client, URL: "redis://" + embedded.Addr(), embedded: embedded}, nil
}

// Close closes the client, and stops the server if it is embedded.
func (s *Server) Close() {
	_ = s.Client.Close() // nothing is left to send
	if s.embedded != nil {
		s.embedded.Close()
	}
}
