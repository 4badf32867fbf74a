// Package faultproxy is a TCP proxy on loopback that breaks connections in the
// ways that networks do.
package faultproxy

import (
	"bytes"
	"context"
	"net"
	"sync"
	"syscall"
	"testing"
	"time"
)

// A Proxy forwards connections to one server until the test ends.
type Proxy struct {
	target   string
	listener net.Listener
	done     chan struct{}
	running  sync.WaitGroup

	mu        sync.Mutex // also guards the links' fields
	links     map[*link]bool
	peak      int
	refusing  bool
	blackhole bool
	delay     time.Duration
	traps     []*Trap
	counts    map[string]int
}

// A link is one proxied connection.
type link struct {
	client, server net.Conn
	silent         bool  // everything on it is dropped, for good
	replyTrap      *Trap // for the reply to the last request
}

// Start runs a proxy for the server at target.
func Start(t testing.TB, target string) *Proxy {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	p := &Proxy{target: target, listener: listener, done: make(chan struct{}), links: map[*link]bool{}, counts: map[string]int{}}
	p.running.Go(p.accept)
	t.Cleanup(func() {
		_ = listener.Close()
		close(p.done)
		p.Refuse(true)
		p.running.Wait()
	})
	return p
}

// Addr returns the address that clients connect to.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// Dial connects to the proxy, for use as a client's dialer. While the proxy
// refuses, it fails as it would at a closed port. (Closing the real port would
// let another process take it.)
func (p *Proxy) Dial(ctx context.Context, network, _ string) (net.Conn, error) {
	p.mu.Lock()
	refusing := p.refusing
	p.mu.Unlock()
	if refusing {
		return nil, &net.OpError{Op: "dial", Net: network, Addr: p.listener.Addr(), Err: syscall.ECONNREFUSED}
	}
	return new(net.Dialer).DialContext(ctx, network, p.Addr())
}

// Refuse sets whether connections are turned away, and cuts the open ones if so.
func (p *Proxy) Refuse(on bool) {
	p.mu.Lock()
	p.refusing = on
	p.mu.Unlock()
	if on {
		p.Cut()
	}
}

// Cut closes every open connection.
func (p *Proxy) Cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		l.close()
	}
}

// Blackhole sets whether all traffic is silently dropped. A connection that has
// lost bytes stays silent afterwards.
func (p *Proxy) Blackhole(on bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.blackhole = on
}

// Silence makes the open connections drop all traffic, while new ones work.
func (p *Proxy) Silence() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		l.silent = true
	}
}

// Delay holds back each chunk of traffic, in each direction, for d.
func (p *Proxy) Delay(d time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.delay = d
}

// PeakConnections returns the most connections that were ever open at once.
func (p *Proxy) PeakConnections() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.peak
}

// Counter returns a function that tells how often clients have sent text since now.
func (p *Proxy) Counter(text string) func() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	start := p.counts[text]
	p.counts[text] = start
	return func() int {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.counts[text] - start
	}
}

func (p *Proxy) accept() {
	for {
		client, err := p.listener.Accept()
		if err != nil {
			return
		}
		p.running.Go(func() { p.serve(client) })
	}
}

func (p *Proxy) serve(client net.Conn) {
	defer client.Close()
	server, err := net.DialTimeout("tcp", p.target, time.Second)
	if err != nil {
		return
	}
	l := &link{client: client, server: server}
	p.mu.Lock()
	if p.refusing {
		l.close()
	}
	p.links[l] = true
	p.peak = max(p.peak, len(p.links))
	p.mu.Unlock()

	p.running.Go(func() {
		p.pump(l, server, client)
		_ = client.Close() // but a held request may still go to the server
	})
	p.pump(l, client, server)
	l.close()
	p.mu.Lock()
	delete(p.links, l)
	p.mu.Unlock()
}

func (l *link) close() {
	_ = l.client.Close()
	_ = l.server.Close()
}

func (p *Proxy) pump(l *link, from, to net.Conn) {
	buffer := make([]byte, 64<<10)
	for {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		trap, delay, drop := p.judge(l, buffer[:n], from == l.client)
		if drop {
			continue
		}
		if trap != nil && !trap.spring(l, p.done) {
			return
		}
		time.Sleep(delay)
		if _, err := to.Write(buffer[:n]); err != nil {
			return
		}
	}
}

func (p *Proxy) judge(l *link, chunk []byte, request bool) (trap *Trap, delay time.Duration, drop bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if request {
		for text := range p.counts {
			p.counts[text] += bytes.Count(chunk, []byte(text))
		}
	}
	if l.silent = l.silent || p.blackhole; l.silent {
		return nil, 0, true
	}
	return p.trapFor(l, chunk, request), p.delay, false
}
