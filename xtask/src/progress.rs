//! Says which steps are running and how far they are, and keeps their results for the final table.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    thread::{self, ThreadId},
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::table::{self, Outcome, Row};

/// The time between two lines that say what is still running.
const INTERVAL: Duration = Duration::from_secs(15);

static STEPS: Mutex<Steps> = Mutex::new(Steps { rows: Vec::new(), running: Vec::new() });

struct Steps {
    /// Each row is kept with the thread that made it.
    rows: Vec<(ThreadId, Row)>,
    running: Vec<Running>,
}

struct Running {
    thread: ThreadId,
    row: usize,
    started: Instant,
    detail: String,
    /// The step has the terminal, so no progress line may be printed.
    is_interactive: bool,
}

fn steps() -> MutexGuard<'static, Steps> {
    STEPS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Steps {
    /// Adds a row below the last one of this thread's current step, and returns its index.
    fn add(&mut self, title: &str, outcome: Outcome) -> usize {
        let thread = thread::current().id();
        let depth = self.running.iter().filter(|step| step.thread == thread).count();
        let last_own = self.rows.iter().rposition(|(maker, _)| *maker == thread);
        let index = match last_own {
            Some(last) if depth > 0 => last + 1,
            _ => self.rows.len(),
        };
        self.rows.insert(index, (thread, Row { title: title.into(), depth, outcome }));
        for step in self.running.iter_mut().filter(|step| step.row >= index) {
            step.row += 1;
        }
        index
    }

    /// The position in `running` of a thread's innermost step.
    fn innermost(&self, thread: ThreadId) -> Option<usize> {
        self.running.iter().rposition(|step| step.thread == thread)
    }

    fn remind(&self) {
        if self.running.iter().any(|step| step.is_interactive) {
            return;
        }
        for (position, step) in self.running.iter().enumerate() {
            if self.innermost(step.thread) == Some(position) {
                let title = &self.rows[step.row].1.title;
                let time = table::clock(step.started.elapsed());
                eprintln!("{}", format!("... {title} ({time}) {}", step.detail).trim_end());
            }
        }
    }
}

/// Runs a whole task, with a progress line at every interval and the table at its end.
pub fn task(work: impl FnOnce() -> Result<()>) -> Result<()> {
    thread::spawn(|| {
        loop {
            thread::sleep(INTERVAL);
            steps().remind();
        }
    });
    let started = Instant::now();
    let result = work();
    let rows: Vec<_> = steps().rows.iter().map(|(_, row)| row.clone()).collect();
    eprint!("\n{}", table::render(&rows, outcome(&result, started)));
    result
}

/// Announces a step, runs it, and records its result and time. Steps can nest.
pub fn step<T>(title: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    eprintln!("==> {title}");
    let (thread, started) = (thread::current().id(), Instant::now());
    {
        let mut steps = steps();
        let row = steps.add(title, Outcome::NotRun);
        let detail = String::new();
        steps.running.push(Running { thread, row, started, detail, is_interactive: false });
    }
    let result = work();
    let mut steps = steps();
    let position = steps.innermost(thread).expect("this step is still listed as running");
    let row = steps.running.remove(position).row;
    steps.rows[row].1.outcome = outcome(&result, started);
    result
}

/// Puts a step that did not run into the table.
pub fn record(title: &str, outcome: Outcome) {
    steps().add(title, outcome);
}

/// Sets what the progress lines say about this thread's current step.
pub fn detail(text: &str) {
    change_current(|step| text.clone_into(&mut step.detail));
}

/// Stops the progress lines until this thread's current step ends.
pub fn leave_terminal_alone() {
    change_current(|step| step.is_interactive = true);
}

fn change_current(change: impl FnOnce(&mut Running)) {
    let mut steps = steps();
    if let Some(position) = steps.innermost(thread::current().id()) {
        change(&mut steps.running[position]);
    }
}

fn outcome<T>(result: &Result<T>, started: Instant) -> Outcome {
    match result {
        Ok(_) => Outcome::Passed(started.elapsed()),
        Err(_) => Outcome::Failed(started.elapsed()),
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn a_nested_step_stays_below_its_parent_while_another_thread_works() {
        step("order: outer", || {
            thread::spawn(|| step("order: beside", || Ok(()))).join().unwrap()?;
            step("order: inner", || -> Result<()> { bail!("broken") }).unwrap_err();
            Ok(())
        })
        .unwrap();

        let rows: Vec<_> = steps().rows.iter().map(|(_, row)| row.clone()).collect();
        let found: Vec<_> = rows
            .iter()
            .filter_map(|row| {
                let passed = matches!(row.outcome, Outcome::Passed(_));
                Some((row.title.strip_prefix("order: ")?, row.depth, passed))
            })
            .collect();
        assert_eq!(found, [("outer", 0, true), ("inner", 1, false), ("beside", 0, true)]);
    }
}
