package supervise

// monotonicClock is CLOCK_MONOTONIC, which package unix does not name for NetBSD.
const monotonicClock = 3
