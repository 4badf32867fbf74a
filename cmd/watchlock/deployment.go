package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
)

// cleanupPatience is how long an unanswered release may delay the exit. What it
// would have removed lapses by itself.
const cleanupPatience = 2 * time.Second

// A deployment is the Redis that the command line names.
type deployment struct {
	endpoints []endpoint
	clients   []redis.UniversalClient // one for each endpoint
	locks     *watchlock.Manager
}

// openDeployment does no I/O: its errors are those of the URLs.
func openDeployment(urls []string) (*deployment, error) {
	source := "--url"
	if len(urls) == 0 {
		source, urls = "REDIS_URL", strings.Fields(os.Getenv("REDIS_URL"))
	}
	if len(urls) == 0 {
		// With localhost as a default, each host would lock alone and all would run.
		return nil, errors.New("no server: give --url or set REDIS_URL, as in redis://localhost:6379")
	}
	d := &deployment{}
	for i, text := range urls {
		e, err := parseEndpoint(text)
		if err == nil && e.topology == single && slices.Contains(d.names(), e.name) {
			err = errors.New("it repeats a server, and those of a quorum must be independent")
		}
		if err != nil && len(urls) > 1 {
			return nil, fmt.Errorf("bad %s (%d of %d): %w", source, i+1, len(urls), err)
		}
		if err != nil {
			return nil, fmt.Errorf("bad %s: %w", source, err)
		}
		d.endpoints = append(d.endpoints, e)
	}
	for _, e := range d.endpoints {
		d.clients = append(d.clients, e.newClient())
	}
	if d.isQuorum() {
		d.locks = watchlock.NewQuorum(d.clients)
	} else {
		d.locks = watchlock.New(d.clients[0])
	}
	return d, nil
}

func withDeployment(urls []string, use func(*deployment) error) error {
	d, err := openDeployment(urls)
	if err != nil {
		return err
	}
	defer d.close()
	return use(d)
}

func (d *deployment) isQuorum() bool { return len(d.endpoints) > 1 }

func (d *deployment) names() (names []string) {
	for _, e := range d.endpoints {
		names = append(names, e.name)
	}
	return names
}

// unavailable reports that Redis did not answer a request, or refused it.
func (d *deployment) unavailable(err error) error {
	where := strings.Join(d.names(), ", ")
	// A quorum's error may be any server's; doctor tells them apart.
	if hint := d.endpoints[0].hint(err); hint != "" && !d.isQuorum() {
		where += "; " + hint
	}
	return exitError{exitUnavailable, fmt.Errorf("%s (Redis at %s)", withoutEcho(err), where)}
}

func (d *deployment) close() {
	// Closing the clients fails whatever the Manager is still waiting for.
	hangUp := func() {
		for _, client := range d.clients {
			_ = client.Close() // a second Close fails, harmlessly
		}
	}
	defer hangUp()
	defer time.AfterFunc(cleanupPatience, hangUp).Stop()
	_ = d.locks.Close() // the exit ends what is still busy
}
