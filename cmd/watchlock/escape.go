package main

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// quote returns a key, label or token as one unambiguous word that cannot
// command a terminal or reorder a line.
func quote(text string) string {
	quoted := strconv.Quote(text)
	if text == "" || text == "-" || strings.Contains(text, " ") || quoted[1:len(quoted)-1] != text {
		return quoted
	}
	return text
}

var lineBreaks = regexp.MustCompile(`\n\s*`)

// safeLine makes a message, which may quote a server or an argument, one line
// of printable text without passwords.
func safeLine(message string) string {
	var line strings.Builder
	for rest := lineBreaks.ReplaceAllString(redact(message), " "); rest != ""; {
		r, size := utf8.DecodeRuneInString(rest)
		if r == utf8.RuneError || !strconv.IsPrint(r) {
			line.WriteString(strings.Trim(strconv.Quote(rest[:size]), `"`))
		} else {
			line.WriteRune(r)
		}
		rest = rest[size:]
	}
	return line.String()
}

// escapeJSON escapes what encoding/json leaves raw, such as C1 and bidi controls.
func escapeJSON(document string) string {
	var escaped strings.Builder
	for _, r := range document {
		if r == '\n' || strconv.IsPrint(r) {
			escaped.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&escaped, `\u%04x`, unit)
		}
	}
	return escaped.String()
}
