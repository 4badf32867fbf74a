package vote

import (
	"strings"
	"testing"
)

// Each table has a row for each number of yeses, a group for each number of noes
// and a letter for each number of failures: Pending, Won, Lost, Failed or Split.
var tables = map[int]string{
	1: `PF L
	    W`,
	2: `PFF LL L
	    PF L
	    W`,
	3: `PPFF PPF LL L
	    PPF PS L
	    WW W
	    W`,
	4: `PPFFF PPFF LLL LL L
	    PPFF PPF LL L
	    PPF PS L
	    WW W
	    W`,
	5: `PPPFFF PPPFF PPPF LLL LL L
	    PPPFF PPPF PPS LL L
	    PPPF PPS PS L
	    WWW WW W
	    WW W
	    W`,
}

// eachCount calls check for every way in which some of the servers can have replied.
func eachCount(servers int, check func(yes, no, failed int)) {
	for yes := range servers + 1 {
		for no := range servers - yes + 1 {
			for failed := range servers - yes - no + 1 {
				check(yes, no, failed)
			}
		}
	}
}

func TestEveryCountOfUpToFiveServers(t *testing.T) {
	for servers, table := range tables {
		rows := strings.Split(table, "\n")
		eachCount(servers, func(yes, no, failed int) {
			got, want := Majority(servers).Decide(yes, no, failed), strings.Fields(rows[yes])[no][failed]
			if strings.ToUpper(got.String())[0] != want {
				t.Errorf("of %d servers, %d yes, %d no and %d failed: %v, want %c", servers, yes, no, failed, got, want)
			}
		})
	}
}

func TestTwoRequestsNeverBothWin(t *testing.T) {
	for servers := 1; servers <= 9; servers++ {
		rule := Majority(servers)
		eachCount(servers, func(ours, theirs, failed int) {
			if rule.Decide(ours, theirs, failed) == Won && rule.Decide(theirs, ours, failed) == Won {
				t.Errorf("of %d servers, %d and %d both win", servers, ours, theirs)
			}
		})
	}
}

func TestOnlyAPendingVoteCanStillBeWon(t *testing.T) {
	for servers := 1; servers <= 9; servers++ {
		rule := Majority(servers)
		eachCount(servers, func(yes, no, failed int) {
			outcome, best := rule.Decide(yes, no, failed), rule.Decide(servers-no-failed, no, failed)
			if outcome != Pending && outcome != Won && best == Won {
				t.Errorf("of %d servers, %d yes, %d no and %d failed is %v, but could be won", servers, yes, no, failed, outcome)
			}
		})
	}
}
