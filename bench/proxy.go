package main

import (
	"bytes"
	"context"
	"net"
	"sync"
	"time"
)

// A delayProxy is a network with a fixed latency and no limit on bandwidth. Bytes
// leave one delay after they arrived, however many are ahead of them.
type delayProxy struct {
	listener net.Listener
	delay    time.Duration // each way
	// inFlight is in order of due time, as the delay is fixed. So one sleeping
	// thread serves every connection.
	inFlight         chan packet
	hangUp           context.CancelFunc
	readers, courier sync.WaitGroup
}

type packet struct {
	due  time.Time
	to   net.Conn
	data []byte // nil closes the connection
}

func startDelayProxy(server string, delay time.Duration) (*delayProxy, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	p := &delayProxy{listener: listener, delay: delay, inFlight: make(chan packet, 4096), hangUp: cancel}
	p.readers.Go(func() { p.accept(ctx, server) })
	p.courier.Go(p.deliver)
	return p, nil
}

func (p *delayProxy) addr() string { return p.listener.Addr().String() }

func (p *delayProxy) close() {
	_ = p.listener.Close()
	p.hangUp()
	p.readers.Wait()
	close(p.inFlight)
	p.courier.Wait()
}

func (p *delayProxy) accept(ctx context.Context, server string) {
	for {
		near, err := p.listener.Accept()
		if err != nil {
			return
		}
		far, err := net.DialTimeout("tcp", server, patience)
		if err != nil {
			_ = near.Close()
			continue
		}
		p.readers.Go(func() { p.read(ctx, near, far) })
		p.readers.Go(func() { p.read(ctx, far, near) })
	}
}

func (p *delayProxy) read(ctx context.Context, from, to net.Conn) {
	defer context.AfterFunc(ctx, func() { _ = from.Close() })()
	buffer := make([]byte, 64<<10)
	for {
		n, err := from.Read(buffer)
		due := time.Now().Add(p.delay)
		if err != nil {
			p.inFlight <- packet{due, to, nil}
			return
		}
		p.inFlight <- packet{due, to, bytes.Clone(buffer[:n])}
	}
}

// deliver relies on both ends reading what they are sent, as Redis and its clients
// do. One that stopped would hold up the rest until it is cut off.
func (p *delayProxy) deliver() {
	for next := range p.inFlight {
		sleepExactly(time.Until(next.due))
		_ = next.to.SetWriteDeadline(next.due.Add(patience))
		if _, err := next.to.Write(next.data); err != nil || next.data == nil {
			_ = next.to.Close()
		}
	}
}
