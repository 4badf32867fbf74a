// Package protocol is what watchlock stores in Redis and says to its scripts:
// key names, tokens, markers, tickets, arguments, replies and messages. It does
// no I/O.
//
// All of it is a stored format. Workers of different releases share locks, so a
// change here must leave what earlier releases wrote readable.
package protocol
