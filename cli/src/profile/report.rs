//! The text of a profile.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use super::totals::{Total, Totals};

/// A larger job shows half as many of the ranks that have caused the most waiting, and of those that have caused the least.
const MAX_ROWS: usize = 16;
const MAX_COLUMNS: usize = 5;
const MAX_NAME: usize = 24;
const MAX_PAIRS: usize = 5;
const MAX_NAMED: usize = 4;

/// A rank that delays the others by less than this part of the run does not stand out.
const LEAST_DELAY: f64 = 0.05;

pub struct Report<'a> {
    ranks: &'a BTreeMap<u32, Totals>,
    elapsed: f64,
    /// How long the others have waited for each rank, in all.
    awaited: BTreeMap<u32, f64>,
    /// The part of that which is the rank's own doing.
    caused: BTreeMap<u32, f64>,
    /// The ranks that the tables show, in order.
    rows: Vec<u32>,
}

impl<'a> Report<'a> {
    pub fn new(ranks: &'a BTreeMap<u32, Totals>) -> Self {
        let mut awaited = BTreeMap::from_iter(ranks.keys().map(|&rank| (rank, 0.0)));
        let mut caused = awaited.clone();
        for ((waiter, rank), time) in waits(ranks) {
            let Some(own) = ranks.get(&rank) else { continue };
            // A wait counts only as far as the waiter has waited longer in all, while both lived. So a rank that is
            // late because it has itself waited causes none.
            let Totals { waiting, elapsed, .. } = ranks[&waiter];
            let excess = waiting * (own.elapsed / elapsed).min(1.0) - own.waiting;
            *awaited.entry(rank).or_default() += time;
            *caused.entry(rank).or_default() += time.min(excess).max(0.0);
        }
        let elapsed = ranks.values().map(|rank| rank.elapsed).fold(0.0, f64::max);
        let mut rows =
            Vec::from_iter(longest_first(caused.clone()).into_iter().map(|(rank, _)| rank));
        if rows.len() > MAX_ROWS {
            rows.drain(MAX_ROWS / 2..rows.len() - MAX_ROWS / 2);
        }
        rows.sort_unstable();
        Self { ranks, elapsed, awaited, caused, rows }
    }

    fn summary(&self) -> Vec<Column> {
        let column = |title: &str, time: &dyn Fn(u32, &Totals) -> f64| {
            Column::of_times(title, self.rows.iter().map(|rank| time(*rank, &self.ranks[rank])))
        };
        vec![
            column("program", &|_, it| it.elapsed - it.busy),
            column("operations", &|_, it| it.busy),
            column("waiting", &|_, it| it.waiting),
            column("waited for", &|rank, _| self.awaited[&rank]),
            column("caused", &|rank, _| self.caused[&rank]),
        ]
    }

    /// A column for each of the names that took longest, and one for the rest.
    fn by_name(&self, list: fn(&Totals) -> &BTreeMap<String, Total>) -> Vec<Column> {
        let mut sums = BTreeMap::<&str, f64>::new();
        for (name, total) in self.ranks.values().flat_map(list) {
            *sums.entry(name).or_default() += total.ns;
        }
        let names = Vec::from_iter(longest_first(sums).into_iter().map(|(name, _)| name));
        let (first, rest) = names.split_at(names.len().min(MAX_COLUMNS));
        let column = |title: &str, names: &[&str]| {
            let of = |rank| names.iter().filter_map(move |name| list(&self.ranks[rank]).get(*name));
            Column::of_times(title, self.rows.iter().map(|rank| of(rank).map(|it| it.ns).sum()))
        };
        let others = (!rest.is_empty()).then(|| column("others", rest));
        first.iter().map(|name| column(name, &[name])).chain(others).collect()
    }

    fn table(&self, f: &mut fmt::Formatter<'_>, title: &str, columns: &[Column]) -> fmt::Result {
        if columns.is_empty() {
            return Ok(());
        }
        let ranks = self.rows.iter().map(|rank| format!("rank {rank}"));
        writeln!(f)?;
        for (row, label) in [title.to_owned()].into_iter().chain(ranks).enumerate() {
            write!(f, "{label:12}")?;
            for Column(cells) in columns {
                write!(f, "  {:>1$}", cells[row], cells[0].chars().count().max(9))?;
            }
            writeln!(f)?;
        }
        Ok(())
    }

    fn verdict(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let delays = longest_first(self.caused.clone());
        let least = (delays[0].1 / 2.0).max(LEAST_DELAY * self.elapsed);
        let slow = Vec::from_iter(delays.iter().filter(|(_, delay)| *delay > least));
        for (rank, delay) in slow.iter().take(MAX_NAMED) {
            let delay = Time(*delay);
            writeln!(f, "rank {rank} holds the others up: it has caused {delay} of their waiting")?;
        }
        match slow.len() {
            0 => writeln!(f, "no rank stands out"),
            1..=MAX_NAMED => Ok(()),
            count => writeln!(f, "so do {} more", count - MAX_NAMED),
        }
    }
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, plural) = (self.ranks.len(), if self.ranks.len() == 1 { "" } else { "s" });
        write!(f, "profile of {count} rank{plural} over {}", Time(self.elapsed))?;
        if count > MAX_ROWS {
            write!(
                f,
                ", showing the {0} that caused the most waiting and the {0} that caused the least",
                MAX_ROWS / 2
            )?;
        }
        writeln!(f)?;
        self.table(f, "time", &self.summary())?;
        self.table(f, "operations", &self.by_name(|rank| &rank.operations))?;
        self.table(f, "phases", &self.by_name(|rank| &rank.phases))?;
        writeln!(f)?;
        for ((waiter, rank), time) in longest_first(waits(self.ranks)).into_iter().take(MAX_PAIRS) {
            writeln!(f, "rank {waiter} waited {} for rank {rank}", Time(time))?;
        }
        let mut stuck = self.ranks.iter().filter(|(_, totals)| totals.unfinished > 0);
        if let Some((rank, _)) = stuck.next() {
            let more = match stuck.count() {
                0 => String::new(),
                count => format!(", and so were {count} more"),
            };
            writeln!(
                f,
                "rank {rank} was last seen in an operation{more}: a wait that has not ended is not counted"
            )?;
        }
        self.verdict(f)
    }
}

/// Each rank's wait for each other one.
fn waits(ranks: &BTreeMap<u32, Totals>) -> impl Iterator<Item = ((u32, u32), f64)> {
    let pairs = ranks.iter().flat_map(|(&waiter, totals)| {
        totals.waits.iter().map(move |(&rank, &time)| ((waiter, rank), time))
    });
    pairs.filter(|((waiter, rank), _)| waiter != rank)
}

fn longest_first<T>(times: impl IntoIterator<Item = (T, f64)>) -> Vec<(T, f64)> {
    let mut times = Vec::from_iter(times);
    times.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    times
}

/// A title, and then a cell for each rank.
struct Column(Vec<String>);

impl Column {
    /// The title may be a user's name for a phase, so it is escaped and cut.
    fn of_times(title: &str, times: impl Iterator<Item = f64>) -> Self {
        let title = title.escape_debug().take(MAX_NAME).collect();
        Self([title].into_iter().chain(times.map(|time| Time(time).to_string())).collect())
    }
}

/// In nanoseconds.
struct Time(f64);

impl Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            ..=0.0 => f.write_str("-"),
            ..1e6 => write!(f, "{:.1} µs", self.0 / 1e3),
            ..1e9 => write!(f, "{:.1} ms", self.0 / 1e6),
            _ => write!(f, "{:.2} s", self.0 / 1e9),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A run of one second, with each `(waiter, rank, milliseconds)`.
    fn report(count: u32, waits: &[(u32, u32, f64)]) -> String {
        let mut ranks = BTreeMap::from_iter((0..count).map(|rank| (rank, Totals::default())));
        ranks.values_mut().for_each(|rank| rank.elapsed = 1e9);
        for &(waiter, rank, time) in waits {
            let totals = ranks.get_mut(&waiter).unwrap();
            totals.waits.insert(rank, time * 1e6);
            totals.waiting += time * 1e6;
        }
        Report::new(&ranks).to_string()
    }

    #[test]
    fn rank_that_only_passes_a_delay_on_is_not_blamed() {
        let report = report(5, &[(1, 2, 200.0), (0, 1, 210.0), (3, 1, 205.0), (4, 1, 205.0)]);
        assert!(report.contains("rank 0 waited 210.0 ms for rank 1"), "{report}");
        let blamed = Vec::from_iter(report.lines().filter(|line| line.contains("holds")));
        assert!(matches!(blamed[..], [line] if line.starts_with("rank 2 ")), "{report}");
    }

    #[test]
    fn ranks_that_wait_for_each_other_equally_are_not_blamed() {
        assert!(report(2, &[(0, 1, 400.0), (1, 0, 420.0)]).ends_with("no rank stands out\n"));
    }

    #[test]
    fn rank_that_has_waited_little_because_it_died_early_is_not_blamed() {
        let totals = |elapsed, rank, waiting| {
            let mut totals = Totals::default();
            (totals.elapsed, totals.waiting, totals.waits) =
                (elapsed, waiting, [(rank, waiting)].into());
            totals
        };
        let ranks = [(0, totals(2e8, 1, 1e8)), (1, totals(1e9, 0, 5e8))].into();
        assert!(Report::new(&ranks).to_string().ends_with("no rank stands out\n"));
    }

    #[test]
    fn large_job_gives_a_short_report_that_shows_its_slow_rank() {
        let report = report(1000, &Vec::from_iter((0..500).map(|rank| (rank, 777, 100.0))));
        assert!(report.lines().count() < 30 && report.contains("\nrank 777   "), "{report}");
    }
}
