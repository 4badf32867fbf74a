package main

import (
	"context"
	"errors"
	"io"
	"regexp"
	"strings"
	"syscall"

	"github.com/redis/go-redis/v9"
)

// A sentinel knows none of these. Redis 6.2 quotes them with backticks.
var unknownDataCommand = regexp.MustCompile(`unknown command .(evalsha|eval|scan)\b`)

// hint says what to change when err suggests that the URL does not fit the
// server, since the client's own words for that are as bare as "EOF".
func (e endpoint) hint(err error) string {
	text := err.Error()
	_, moved := redis.IsMovedError(err)
	switch {
	case moved && e.topology != cluster:
		return "it is a cluster node: write redis+cluster://"
	case e.topology == cluster && strings.Contains(text, "cluster support disabled"):
		return "it is not a cluster node: leave out +cluster"
	case e.topology == single && unknownDataCommand.MatchString(text):
		return "if it is a sentinel, write redis+sentinel:// and ?master_name=NAME"
	case e.topology == sentinel && strings.Contains(text, "unknown command"):
		return "if it is not a sentinel, leave out +sentinel"
	case e.topology == sentinel && strings.Contains(text, redis.Nil.Error()):
		return "the sentinel does not know that master_name"
	case e.topology == sentinel && (strings.Contains(text, "NOAUTH") || strings.Contains(text, "WRONGPASS")):
		return "the sentinels' password goes before the @, and the data servers' in the password option"
	case !e.tls && (errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET)):
		return "if it needs TLS, begin the URL with rediss"
	case e.tls && strings.Contains(text, context.DeadlineExceeded.Error()): // the library does not wrap it
		return "check that it is up, and that this is its TLS port"
	}
	return ""
}
