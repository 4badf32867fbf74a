package main

import (
	"fmt"
	"io"
	"slices"
	"strconv"
	"text/tabwriter"
)

// report prints each entrant's medians and their range over the rounds, and then
// the first entrant's ratio to its best rival on each metric.
// An entrant that was left out has no results.
func report(out io.Writer, w work, rounds int, results [][]figures) error {
	fmt.Fprintf(out, "\n%s: %s; rounds: %d\n", w.name, w.title, rounds)
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	for _, m := range w.metrics {
		fmt.Fprint(table, "\t", m.name)
	}
	var rivals []figures
	var first figures
	for i, e := range w.entrants {
		if results[i] == nil {
			continue
		}
		fmt.Fprint(table, "\n", e.name)
		medians := make(figures, len(w.metrics))
		for m := range medians {
			values := column(results[i], m)
			medians[m] = median(values)
			fmt.Fprintf(table, "\t%s (%s-%s)", rounded(medians[m]), rounded(slices.Min(values)), rounded(slices.Max(values)))
		}
		if i == 0 {
			first = medians
		} else if !e.floor {
			rivals = append(rivals, medians)
		}
	}
	if first != nil && len(rivals) > 0 {
		fmt.Fprint(table, "\nratio to the best other")
		for i, m := range w.metrics {
			fmt.Fprint(table, "\t", ratio(first[i], m.best(column(rivals, i))))
		}
	}
	fmt.Fprintln(table)
	return table.Flush()
}

func (m metric) best(values []float64) float64 {
	if m.lowerIsBetter {
		return slices.Min(values)
	}
	return slices.Max(values)
}

func column(rows []figures, i int) (values []float64) {
	for _, row := range rows {
		values = append(values, row[i])
	}
	return values
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func ratio(value, other float64) string {
	if other == 0 {
		return "-"
	}
	return rounded(value / other)
}

// rounded keeps at least three significant digits.
func rounded(value float64) string {
	if value >= 100 {
		return strconv.FormatFloat(value, 'f', 0, 64)
	}
	return strconv.FormatFloat(value, 'g', 3, 64)
}
