package batch

import (
	"strconv"
	"sync"

	"github.com/watchlock/watchlock/internal/keyname"
)

// IsCluster reports whether the Sender's client is that of a cluster.
func (s *Sender) IsCluster() bool { return s.cluster != nil }

// SlotTag returns the least positive number that hashes to key's cluster slot.
func SlotTag(key string) string { return strconv.Itoa(int(slotTags()[keyname.Slot(key)])) }

var slotTags = sync.OnceValue(func() *[16384]int32 {
	var tags [16384]int32
	for n, missing := 1, len(tags); missing > 0; n++ {
		if tag := &tags[keyname.Slot(strconv.Itoa(n))]; *tag == 0 {
			*tag = int32(n)
			missing--
		}
	}
	return &tags
})
