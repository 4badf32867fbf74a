package watchlock

import (
	"fmt"
	"strings"
	"time"

	"github.com/google/uuid"
)

const (
	maxLabelBytes = 256
	maxTokenBytes = 1024

	labelSeparator = "@"

	// A marker stands in for a token, and no renewal matches it.
	// release.lua knows the revoked and cooling ones.
	reservedPrefix = "watchlock:"
	revokedPrefix  = reservedPrefix + "revoked:"
	coolingPrefix  = reservedPrefix + "cooling:"
	detachedPrefix = reservedPrefix + "detached:"
)

func (s *settings) newToken() (string, error) {
	if s.tokenFunc == nil {
		id, err := uuid.NewV7()
		if err != nil {
			return "", fmt.Errorf("making a token: %w", err)
		}
		return id.String() + labelSeparator + s.label, nil
	}
	token := s.tokenFunc()
	switch {
	case token == "" || len(token) > maxTokenBytes:
		return "", fmt.Errorf("WithTokenFunc: a token must have 1 to %d bytes, not %d", maxTokenBytes, len(token))
	case strings.HasPrefix(token, reservedPrefix):
		return "", fmt.Errorf("WithTokenFunc: a token must not begin with %q", reservedPrefix)
	}
	return token, nil
}

// parseToken reads a token that newToken made without a tokenFunc.
func parseToken(token string) (asked time.Time, label string, ok bool) {
	text, label, found := strings.Cut(token, labelSeparator)
	id, err := uuid.Parse(text)
	if !found || err != nil || id.Version() != 7 || id.String() != text {
		return time.Time{}, "", false
	}
	return time.Unix(id.Time().UnixTime()), label, true
}
