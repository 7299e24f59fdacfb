//! One row of the table.

use std::time::Duration;

use crate::bench::table;

pub struct Outcome {
    pub what: String,
    /// With no policy, with the policy, and in the best case: a number for the chart, and its text.
    pub figures: [Option<(f64, String)>; 3],
    pub target: String,
    pub is_met: bool,
}

impl Outcome {
    pub fn of_times(what: &str, times: [Option<Duration>; 3], target: &str, is_met: bool) -> Self {
        let figures = times.map(|time| time.map(|time| (time.as_secs_f64(), table::time(time))));
        Self { what: what.into(), figures, target: target.into(), is_met }
    }

    pub fn print(&self) {
        let [none, policy, best] =
            self.figures.each_ref().map(|figure| figure.as_ref().map_or("", |(_, text)| text));
        let met = if self.is_met { "yes" } else { "**no**" };
        println!("| {} | {none} | {policy} | {best} | {} | {met} |", self.what, self.target);
    }
}
