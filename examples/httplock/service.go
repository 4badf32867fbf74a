package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/watchlock/watchlock"
)

const tokenHeader = "Lock-Token"

// A service keeps no record of its locks: all that matters is in Redis.
type service struct {
	locks   *watchlock.Manager
	timeout time.Duration
}

func (s *service) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/lock/acquireLock", only(http.MethodGet, s.acquire))
	mux.HandleFunc("/lock/releaseLock", only(http.MethodPost, s.release))
	return http.MaxBytesHandler(mux, maxRequestBytes)
}

// only stands in for ServeMux's method patterns, where GET lets HEAD take a lock too.
func only(method string, handle http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.Method != method {
			w.Header().Set("Allow", method)
			answer(w, http.StatusMethodNotAllowed, "The method must be "+method+".")
			return
		}
		handle(w, r)
	}
}

func (s *service) acquire(w http.ResponseWriter, r *http.Request) {
	key, ttl, err := acquireParameters(r)
	if err != nil {
		badRequest(w, err)
		return
	}
	ctx, cancel := context.WithTimeout(r.Context(), s.timeout)
	defer cancel()

	// The holder is the HTTP client. The maximum hold has this process forget the
	// lease, rather than keep it in memory for the TTL; the key stays in Redis.
	mu := s.locks.Mutex(key, watchlock.WithTTL(ttl), watchlock.WithoutRenewal(), watchlock.WithMaxHold(time.Millisecond))
	switch err := mu.TryLock(ctx); {
	case err == nil:
		w.Header().Set(tokenHeader, mu.Lease().Token())
		answer(w, http.StatusOK, "Lock acquired successfully.")
	case errors.Is(err, watchlock.ErrLocked):
		answer(w, http.StatusConflict, "Failed to acquire lock.")
	default:
		unavailable(w, err)
	}
}

func (s *service) release(w http.ResponseWriter, r *http.Request) {
	key, token, err := releaseParameters(r)
	if err != nil {
		badRequest(w, err)
		return
	}
	ctx, cancel := context.WithTimeout(r.Context(), s.timeout)
	defer cancel()

	switch err := s.locks.Release(ctx, key, token); {
	case err == nil:
		answer(w, http.StatusOK, "Lock released successfully.")
	case errors.Is(err, watchlock.ErrNotHeld):
		answer(w, http.StatusConflict, "Failed to release lock.")
	default:
		unavailable(w, err)
	}
}

func badRequest(w http.ResponseWriter, cause error) {
	answer(w, http.StatusBadRequest, "Bad request: "+cause.Error())
}

func unavailable(w http.ResponseWriter, cause error) {
	answer(w, http.StatusServiceUnavailable, "Redis is unavailable: "+cause.Error())
}

func answer(w http.ResponseWriter, status int, text string) {
	// The text may quote the request, so no browser may take it for a page.
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	// A cache that repeated a success would make a second holder.
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	fmt.Fprint(w, text)
}
