package main

import (
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strings"

	"github.com/redis/go-redis/v9"
)

// No error here quotes the URL, or wraps a parser's error, which would.

// clientDefaults make a dead or frozen server a prompt error. The library does
// its own resending. A URL may override them, since the last value counts.
const clientDefaults = "dial_timeout=2s&read_timeout=2s&dialer_retries=1&max_retries=-1&context_timeout_enabled=true"

var (
	schemes  = regexp.MustCompile(`(?i)^(rediss?(\+cluster|\+sentinel)?|unix)://`)
	database = regexp.MustCompile(`^/?\d{0,9}/?$`)
	// An "@" past the host, or any "#", is most likely in a password, whose
	// first part would be taken for the host and printed.
	strayDelimiter = regexp.MustCompile(`(?s)#|://[^/?]*[/?].*@`)
)

type topology string

const (
	single   topology = ""
	cluster  topology = "cluster"
	sentinel topology = "sentinel"
)

// An endpoint is what one URL names.
type endpoint struct {
	name      string // safe to print
	topology  topology
	tls       bool
	newClient func() redis.UniversalClient
}

func parseEndpoint(text string) (endpoint, error) {
	if !schemes.MatchString(text) {
		return endpoint{}, errors.New("it must begin with redis://, redis+cluster:// or redis+sentinel://, the same with rediss, or unix://")
	}
	u, err := url.Parse(text)
	if err != nil || strayDelimiter.MatchString(text) {
		return endpoint{}, errors.New("it is malformed: check the host and port, and percent-encode any of @ / ? # % and space in the password")
	}
	scheme, kind, _ := strings.Cut(u.Scheme, "+")
	u.Scheme = scheme
	e := endpoint{name: u.Host, topology: topology(kind), tls: scheme == "rediss"}
	switch {
	case scheme == "unix" && (u.Path == "" || u.Host != ""):
		return endpoint{}, errors.New("it needs the socket's full path, as in unix:///run/redis.sock")
	case scheme == "unix":
		e.name = u.Path
	case u.Hostname() == "":
		return endpoint{}, errors.New("it names no host")
	case !database.MatchString(u.Path):
		return endpoint{}, errors.New("its path is not a database number")
	case e.topology == cluster && strings.Trim(u.Path, "/0") != "":
		return endpoint{}, errors.New("a cluster has only database 0")
	case e.topology == sentinel && u.Query().Get("master_name") == "":
		return endpoint{}, errors.New("a Sentinel URL needs ?master_name=NAME")
	}

	// Options are added one by one, so that a bad one can be named by its place.
	options := strings.Split(u.RawQuery, "&")
	u.RawQuery = clientDefaults
	for i, option := range options {
		u.RawQuery += "&" + option
		_, malformed := url.ParseQuery(option) // go-redis would pass over it
		if e.newClient, err = clientMaker(e.topology, u.String()); err != nil || malformed != nil {
			return endpoint{}, fmt.Errorf(`option %d after the "?" is unknown or unsupported here, or has a bad value`, i+1)
		}
	}
	return e, nil
}

func clientMaker(t topology, text string) (func() redis.UniversalClient, error) {
	switch t {
	case cluster:
		options, err := redis.ParseClusterURL(text)
		return func() redis.UniversalClient { return redis.NewClusterClient(options) }, err
	case sentinel:
		options, err := redis.ParseFailoverURL(text)
		if err == nil && (options.ReplicaOnly || options.RouteByLatency || options.RouteRandomly) {
			err = errors.New("locks live on the primary")
		}
		return func() redis.UniversalClient { return redis.NewFailoverClient(options) }, err
	default:
		options, err := redis.ParseURL(text)
		return func() redis.UniversalClient { return redis.NewClient(options) }, err
	}
}
