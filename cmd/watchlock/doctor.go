package main

import (
	"cmp"
	"context"
	"os"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/spf13/cobra"
)

// examPatience bounds all the checks of one server.
const examPatience = 30 * time.Second

type verdict string

const (
	pass    verdict = "ok"
	unknown verdict = "unknown"
	warn    verdict = "warn"
	fail    verdict = "FAIL"
)

// A finding is the result of one check. Its detail says what to change.
type finding struct {
	check   string
	verdict verdict
	detail  string
}

// advise returns the detail of a check that met err.
func advise(err error, remedy string) string {
	if remedy == "" {
		return withoutEcho(err)
	}
	return withoutEcho(err) + "; " + remedy
}

// An exam is the checking of one primary.
type exam struct {
	name     string
	node     redis.UniversalClient // reaches this server alone
	client   redis.UniversalClient // what locks on it go through
	endpoint endpoint
	quorum   bool

	unreachable error
	info        serverInfo
	findings    []finding
}

func newDoctorCommand(urls *[]string) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check that Redis is fit to hold locks",
		Long: `Check that Redis is fit to hold locks, and say what to change.

On every primary it checks version, eviction policy, persistence, replicas and
their clocks, latency and rights. It takes real locks on a probe key, and removes
them. The exit status is 1 if a check fails; warnings leave it 0.`,
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	ttl := durationFlag{defaultTTL}
	cmd.Flags().Var(&ttl, "ttl", "the TTL that your locks use, to judge latency by")
	var grace durationFlag
	cmd.Flags().Var(&grace, "grace", "the grace that your locks use, to judge clocks by (default ttl/10)")
	prefix := cmd.Flags().String("prefix", "", "begin the probe key with `PREFIX`, for a user who may touch only some keys")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if ttl.Duration < minTTL {
			return errShortTTL
		}
		if err := settleGrace(&grace, cmd.Flags().Changed("grace"), ttl.Duration); err != nil {
			return err
		}
		// A signal cuts the checks short, but not the removal of their keys.
		ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		return withDeployment(*urls, func(d *deployment) error {
			exams := planExams(ctx, d)
			var running sync.WaitGroup
			for _, e := range exams {
				running.Go(func() { e.run(ctx, *prefix, ttl.Duration, grace.Duration) })
			}
			running.Wait()
			if ctx.Err() != nil {
				return refusal("the checks were cut short: %w", context.Cause(ctx))
			}
			return reportExams(d, exams)
		})
	}
	return cmd
}

// planExams returns an exam for each primary.
func planExams(ctx context.Context, d *deployment) (exams []*exam) {
	ctx, cancel := context.WithTimeout(ctx, examPatience)
	defer cancel()
	var mu sync.Mutex
	for i, client := range d.clients {
		add := func(name string, node redis.UniversalClient, err error) {
			mu.Lock()
			defer mu.Unlock()
			exams = append(exams, &exam{name: name, node: node, client: client, endpoint: d.endpoints[i], quorum: d.isQuorum(), unreachable: err})
		}
		nodes, ok := client.(*redis.ClusterClient)
		if !ok {
			add(d.endpoints[i].name, client, nil)
			continue
		}
		before := len(exams)
		err := nodes.ForEachMaster(ctx, func(_ context.Context, node *redis.Client) error {
			add(node.Options().Addr, node, nil)
			return nil
		})
		if err == nil && len(exams) == before {
			err = errNoSlots
		}
		if err != nil {
			add(d.endpoints[i].name, client, err)
		}
	}
	slices.SortFunc(exams, func(a, b *exam) int { return strings.Compare(a.name, b.name) })
	return exams
}

func (e *exam) run(ctx context.Context, prefix string, ttl, grace time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, examPatience)
	defer cancel()
	var slowest time.Duration
	if e.unreachable == nil {
		slowest, e.unreachable = slowestRoundTrip(ctx, e.node)
	}
	if e.unreachable != nil {
		e.findings = []finding{{"connection", fail, advise(e.unreachable, cmp.Or(e.endpoint.hint(e.unreachable), "check the URL, and that the server is up"))}}
		return
	}
	e.findings = e.checkSettings(ctx)
	e.findings = append(e.findings, e.checkClocks(ctx, grace)...)
	e.findings = append(e.findings, judgeLatency(slowest, ttl), e.checkLocking(ctx, prefix), e.checkListing(ctx, prefix))
	if !e.quorum { // whose waiters poll
		e.findings = append(e.findings, e.checkChannels(ctx))
	}
}

func reportExams(d *deployment, exams []*exam) error {
	var sections []string
	failures := 0
	section := func(title string, findings []finding) {
		sections = append(sections, quote(title)+"\n"+table(mapped(findings, func(f finding) []string {
			if f.verdict == fail {
				failures++
			}
			return []string{"  " + string(f.verdict), f.check, safeLine(f.detail)}
		})))
	}
	for _, e := range exams {
		section(e.name, e.findings)
	}
	if d.isQuorum() {
		section("quorum", []finding{judgeQuorum(len(d.endpoints), mapped(exams, func(e *exam) string { return e.info["run_id"] }))})
	}
	switch err := emit(strings.Join(sections, "\n")); {
	case err != nil:
		return err
	case !slices.ContainsFunc(exams, func(e *exam) bool { return e.unreachable == nil }):
		return d.unavailable(exams[0].unreachable)
	case failures > 0:
		return refusal("%d of the checks failed", failures)
	}
	return nil
}
