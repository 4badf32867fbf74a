package mutants

// List holds the broken locks that the fault test and the simulator must both catch.
var List = []Mutant{
	{"no deadline timer", "hold.go", map[string]string{
		"h.lease.endIfLapsed(time.Now())": "",
	}, Exclusion},
	{"no token check in extend", "scripts/extend.lua", map[string]string{
		"redis.pcall('GET', key) == token":  "type(redis.pcall('GET', key)) == 'string'",
		"if expiry < now then return 0 end": "",
	}, Exclusion},
	{"no token check in release", "scripts/release.lua", map[string]string{
		"owner ~= tokens[i]":         "false",
		"return lock.owner == token": "return lock.owner ~= nil",
	}, Exclusion},
	{"a permit too many", "scripts/acquire.lua", map[string]string{
		"lock.used + weight <= size": "lock.used + weight <= size + 1",
	}, Exclusion},
	{"a coarse fence", "scripts/acquire.lua", map[string]string{
		"last + 1, time[1] * 1000000 + time[2]": "last, time[1] * 1000000",
	}, FenceOrder},
}
