package main

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// timerSlack is how much longer than asked Linux lets a thread sleep.
const timerSlack = 50 * time.Microsecond

var loopback = [4]byte{127, 0, 0, 1}

// A delayProxy is a network with a fixed latency and no limit on bandwidth. Bytes
// leave one delay after they arrived, however many are ahead of them.
//
// It is one loop around select, on sockets that Go's poller never sees. That
// poller waits in whole milliseconds, and waking goroutines for every packet would
// take CPU from the trial, and most from the libraries that send the most packets.
type delayProxy struct {
	addr                 string
	delay                time.Duration // each way
	listener, serverPort int
	stopping             atomic.Bool
	loop                 sync.WaitGroup

	// The rest belongs to the loop.
	reading  map[int]int // each socket that may still bring bytes, and where they go
	inFlight []packet    // in order of due time, as the delay is fixed
	buffer   [64 << 10]byte
}

type packet struct {
	due  time.Time
	to   int
	data []byte // nil, the last packet for a socket, hangs up
}

// startDelayProxy returns a proxy for a server on loopback.
func startDelayProxy(serverPort int, delay time.Duration) (*delayProxy, error) {
	listener, err := prepare(unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0))
	if err != nil {
		return nil, err
	}
	err = errors.Join(unix.Bind(listener, &unix.SockaddrInet4{Addr: loopback}), unix.Listen(listener, unix.SOMAXCONN))
	bound, nameErr := unix.Getsockname(listener)
	if err != nil || nameErr != nil {
		return nil, errors.Join(err, nameErr, unix.Close(listener))
	}
	p := &delayProxy{
		addr:  netip.AddrPortFrom(netip.AddrFrom4(loopback), uint16(bound.(*unix.SockaddrInet4).Port)).String(),
		delay: delay, listener: listener, serverPort: serverPort, reading: map[int]int{},
	}
	p.loop.Go(p.run)
	return p, nil
}

// prepare sets up a new socket, or closes it.
func prepare(socket int, err error) (int, error) {
	if err != nil {
		return -1, err
	}
	unix.CloseOnExec(socket)
	timeout := unix.NsecToTimeval(int64(patience))
	err = errors.Join(
		unix.SetsockoptInt(socket, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1),
		unix.SetsockoptTimeval(socket, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &timeout))
	if socket >= unix.FD_SETSIZE {
		err = errors.New("too many connections for select")
	}
	if err != nil {
		return -1, errors.Join(err, unix.Close(socket))
	}
	return socket, nil
}

func (p *delayProxy) close() {
	p.stopping.Store(true)
	p.loop.Wait()
	for from := range p.reading {
		p.hangUp(from)
	}
	p.deliver(time.Now().Add(p.delay))
	_ = unix.Close(p.listener)
}

func (p *delayProxy) run() {
	for !p.stopping.Load() {
		ready := p.await()
		due := time.Now().Add(p.delay)
		for from, to := range p.reading {
			if !ready.IsSet(from) {
				continue
			}
			if n, _ := unix.Read(from, p.buffer[:]); n > 0 {
				p.inFlight = append(p.inFlight, packet{due, to, bytes.Clone(p.buffer[:n])})
			} else {
				p.hangUp(from)
			}
		}
		if ready.IsSet(p.listener) {
			if err := p.accept(); err != nil {
				fmt.Fprintln(os.Stderr, "bench: the proxy dropped a connection:", err)
			}
		}
		p.deliver(time.Now())
	}
}

// await returns the sockets that can be read, once there is one or a packet is due.
func (p *delayProxy) await() (ready unix.FdSet) {
	ready.Set(p.listener)
	highest := p.listener
	for socket := range p.reading {
		ready.Set(socket)
		highest = max(highest, socket)
	}
	wait := 50 * time.Millisecond // to notice close
	if len(p.inFlight) > 0 {
		wait = max(time.Until(p.inFlight[0].due)-timerSlack, time.Microsecond) // zero would spin
	}
	timeout := unix.NsecToTimeval(int64(wait))
	if _, err := unix.Select(highest+1, &ready, nil, nil, &timeout); err != nil {
		ready.Zero() // a signal cut it short
	}
	return ready
}

func (p *delayProxy) accept() error {
	near, _, err := unix.Accept(p.listener)
	if near, err = prepare(near, err); err != nil {
		return err
	}
	far, err := prepare(unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0))
	if err != nil {
		return errors.Join(err, unix.Close(near))
	}
	// After a signal the connection is still made, and a write waits for it.
	if err := unix.Connect(far, &unix.SockaddrInet4{Addr: loopback, Port: p.serverPort}); err != nil && !errors.Is(err, unix.EINTR) {
		return errors.Join(err, unix.Close(near), unix.Close(far))
	}
	p.reading[near], p.reading[far] = far, near
	return nil
}

// hangUp closes both ends of a connection, after the bytes that are on their way.
func (p *delayProxy) hangUp(from int) {
	to, due := p.reading[from], time.Now().Add(p.delay)
	delete(p.reading, from)
	delete(p.reading, to)
	p.inFlight = append(p.inFlight, packet{due, from, nil}, packet{due, to, nil})
}

// deliver relies on both ends reading what they are sent, as Redis and its clients
// do. One that stopped would hold up the rest until it is cut off.
func (p *delayProxy) deliver(now time.Time) {
	for ; len(p.inFlight) > 0 && !p.inFlight[0].due.After(now); p.inFlight = p.inFlight[1:] {
		next := p.inFlight[0]
		if next.data == nil {
			_ = unix.Close(next.to)
		} else if n, _ := unix.Write(next.to, next.data); n < len(next.data) {
			_ = unix.Shutdown(next.to, unix.SHUT_RDWR) // the next read hangs up
		}
	}
}
