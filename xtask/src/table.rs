//! The table of steps, results and times that ends every task.

use std::{fmt::Write, time::Duration};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Passed(Duration),
    Failed(Duration),
    /// An earlier run passed the step on the same sources.
    PassedEarlier,
    /// The task stopped before the step began.
    NotRun,
}

#[derive(Clone, Debug)]
pub struct Row {
    pub title: String,
    /// The number of steps that contain this one. Their times include its time.
    pub depth: usize,
    pub outcome: Outcome,
}

/// Lays out the rows, and a last one for the whole task.
pub fn render(rows: &[Row], whole: Outcome) -> String {
    let total = Row { title: "Total".into(), depth: 0, outcome: whole };
    let mut lines = vec![["Step".to_owned(), "Result".to_owned(), "Time".to_owned()]];
    lines.extend(rows.iter().chain([&total]).map(cells));
    let [titles, results, times] =
        [0, 1, 2].map(|column| lines.iter().map(|line| line[column].len()).max().unwrap_or(0));
    let mut text = String::new();
    for [title, result, time] in lines {
        let line = format!("{title:titles$}  {result:results$}  {time:>times$}");
        writeln!(text, "{}", line.trim_end()).expect("writing to a string cannot fail");
    }
    text
}

fn cells(Row { title, depth, outcome }: &Row) -> [String; 3] {
    let (result, time) = match *outcome {
        Outcome::Passed(time) => ("ok", clock(time)),
        Outcome::Failed(time) => ("FAILED", clock(time)),
        Outcome::PassedEarlier => ("passed earlier", String::new()),
        Outcome::NotRun => ("not run", String::new()),
    };
    [format!("{}{title}", "  ".repeat(*depth)), result.into(), time]
}

/// Formats a time as `m:ss`, or from one hour on as `h:mm:ss`.
pub fn clock(time: Duration) -> String {
    let (minutes, seconds) = (time.as_secs() / 60, time.as_secs() % 60);
    if minutes < 60 {
        format!("{minutes}:{seconds:02}")
    } else {
        format!("{}:{:02}:{seconds:02}", minutes / 60, minutes % 60)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_aligns_every_kind_of_result() {
        let row = |title: &str, depth, outcome| Row { title: title.into(), depth, outcome };
        let rows = [
            row("Lints", 0, Outcome::PassedEarlier),
            row("Demo", 0, Outcome::Failed(Duration::from_secs(754))),
            row("Build", 1, Outcome::Passed(Duration::from_millis(9_900))),
            row("Node", 0, Outcome::NotRun),
        ];
        let expected = "\
Step     Result             Time
Lints    passed earlier
Demo     FAILED            12:34
  Build  ok                 0:09
Node     not run
Total    FAILED          1:02:03
";
        assert_eq!(render(&rows, Outcome::Failed(Duration::from_secs(3723))), expected);
    }
}
