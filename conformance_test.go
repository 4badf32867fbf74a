package watchlock_test

import (
	"reflect"
	"runtime"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock/internal/testredis"
)

// everywhere are the properties that hold on every deployment.
var everywhere = []func(*site){
	holdersNeverOverlap,
	holdOutlastsItsTTL,
	contextBoundsTheWaitNotTheHold,
	deletedKeyIsALossAndStaysDeleted,
	unlockReportsALossThatNobodyNoticed,
	unlockWithAnEndedContextReleases,
	lateUnlockCannotFreeAnotherGoroutine,
	oldLeaseCannotReleaseANewHold,
	doCoversWorkAfterCancellation,
	doReportsLossEvenIfWorkSucceeds,
	doReleasesOnPanic,
	fixedLeaseIsNeverRenewed,
	closeEndsLeasesAndWaitersButKeepsKeys,
	nestedLockFailsAtOnce,
	foreignDataIsBusyAndUntouched,
	keysMayHoldAnyBytes,
	managerReleaseComparesTheToken,
	revokeNeverMakesTwoHolders,
	inspectAndListDescribeAMutex,
	minHoldRunsACronJobOnce,
	minHoldSurvivesRenewalAndCrash,
	maxHoldEndsAHungHolder,
	leadContendsAgainAfterLoss,
	leadEndsWithItsContext,
	ticketWorksOnce,
	ticketCarriesTheMinimumHold,
	liveTokenCannotBeResumed,
	multiMutexTakesAllOrNone,
	multiMutexNeverDeadlocks,
	multiMutexIsLostWithAnyKey,
}

// queued are the properties that need a queue or a fence, which a quorum lacks.
var queued = []func(*site){
	waitersAreServedInOrder,
	releaseHandsOffWithoutPolling,
	fenceRisesThroughHandOffs,
	multiMutexFenceOutranksAndIsWrittenBack,
	multiMutexStartsOverIfAKeyIsLostWhileItWaits,
	readersShareAndExcludeWriters,
	neitherReadersNorWritersStarve,
	deadReaderLapsesWhileLiveOnesStay,
	semaphoreNeverExceedsItsSize,
	largeRequestIsNotStarved,
	deadHoldersPermitsReturn,
	anotherSizeIsAnError,
	sharedHoldsCanBeRevokedAndKept,
}

func TestConformance(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) deployment{
		"miniredis": startMiniredis, "redis": startRedis, "cluster": startCluster,
		"sentinel": startSentinel, "quorum": startQuorum,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := start(t)
			check := func(properties []func(*site)) {
				for _, property := range properties {
					_, name, _ := strings.Cut(runtime.FuncForPC(reflect.ValueOf(property).Pointer()).Name(), "_test.")
					t.Run(name, func(t *testing.T) {
						t.Parallel()
						property(newSite(t, d))
					})
				}
			}
			check(everywhere)
			if !d.quorum {
				check(queued)
			}
		})
	}
}

func startCluster(t *testing.T) deployment {
	cluster := testredis.StartCluster(t)
	return deployment{connect: func() []redis.UniversalClient {
		return []redis.UniversalClient{redis.NewClusterClient(cluster.Options())}
	}}
}

func startSentinel(t *testing.T) deployment {
	sentinel := testredis.StartSentinel(t, never)
	return deployment{connect: func() []redis.UniversalClient {
		return []redis.UniversalClient{redis.NewFailoverClient(sentinel.Options())}
	}}
}

func startQuorum(t *testing.T) deployment {
	return quorumOf(startRedis(t), startRedis(t), startRedis(t))
}

func quorumOf(servers ...deployment) deployment {
	return deployment{quorum: true, connect: func() (clients []redis.UniversalClient) {
		for _, server := range servers {
			clients = append(clients, server.connect()...)
		}
		return clients
	}}
}
