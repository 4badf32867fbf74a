//go:build unix

package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
)

// A child is the holder's process, as its parent sees it.
type child struct {
	cmd   *exec.Cmd
	input io.Closer // closing it lets the holder write
	lines *bufio.Scanner
	story timeline
}

// startChild runs this program again as the holder of key. The end of ctx kills it.
func startChild(ctx context.Context, url, key string, story timeline) (*child, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, program)
	// The URL may hold a password, and other users can see arguments.
	cmd.Env = append(os.Environ(), "REDIS_URL="+url, holderKeyVariable+"="+key)
	cmd.Stderr = os.Stderr
	cmd.SysProcAttr = dieWithParent()
	input, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	output, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("starting the holder: %w", err)
	}
	return &child{cmd: cmd, input: input, lines: bufio.NewScanner(output), story: story}, nil
}

func (c *child) pauseBeforeWrite() error {
	for c.relayLine() {
		if c.lines.Text() == aboutToWrite {
			return c.signal(syscall.SIGSTOP, "is paused with SIGSTOP, and its watchdog with it")
		}
	}
	return errors.Join(errors.New("the holder ended before it could be paused"), c.cmd.Wait())
}

func (c *child) resumeToEnd() error {
	if err := errors.Join(c.input.Close(), c.signal(syscall.SIGCONT, "is resumed with SIGCONT")); err != nil {
		return err
	}
	for more := true; more; {
		more = c.relayLine()
	}
	if err := c.cmd.Wait(); err != nil {
		return fmt.Errorf("the holder failed: %w", err)
	}
	return nil
}

func (c *child) relayLine() bool {
	if !c.lines.Scan() {
		return false
	}
	c.story.tell("holder", c.lines.Text())
	return true
}

func (c *child) signal(signal syscall.Signal, news string) error {
	if err := c.cmd.Process.Signal(signal); err != nil {
		return fmt.Errorf("signalling the holder: %w", err)
	}
	c.story.tell("holder", news)
	return nil
}

// kill uses SIGKILL, which ends even a stopped process. Its errors say only that
// the child was killed, or had ended already.
func (c *child) kill() {
	_ = c.cmd.Process.Kill()
	_ = c.cmd.Wait()
}
