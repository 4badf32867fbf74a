// Package jobs runs work that must happen once among many processes: [Once] for a
// single job, and [Every] for each tick of a schedule.
//
// A job is an ordinary mutex and, beside it, a record that is read and written only
// under that mutex, with [watchlock.Lease.Tx]. So a job never runs twice at a time,
// and never after it was recorded as done. A process can die between doing the work
// and recording it, and another then does it again: make the work safe to repeat.
//
// Jobs need a single server, Sentinel or Cluster. They ignore [watchlock.WithMinHold].
package jobs
