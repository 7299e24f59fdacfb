//! Runs the parts of the test suite as steps, and skips those that the journal has as passed.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};

use crate::{progress, resume::Journal, table::Outcome};

/// A piece of the suite that passes or fails as a whole.
pub struct Part {
    /// The journal knows the part by this title, so it must name any input besides the sources.
    title: String,
    work: Box<dyn Fn() -> Result<()> + Sync>,
}

impl Part {
    pub fn new(title: impl Into<String>, work: impl Fn() -> Result<()> + Sync + 'static) -> Self {
        Self { title: title.into(), work: Box::new(work) }
    }
}

pub struct Runner {
    /// Without a journal, every part runs.
    journal: Option<Journal>,
    failures: Mutex<Vec<String>>,
}

impl Runner {
    pub fn new(journal: Option<Journal>) -> Self {
        Self { journal, failures: Mutex::default() }
    }

    /// Runs parts in order, until any part has failed on any thread.
    pub fn until_failure(&self, parts: &[Part]) {
        for part in parts {
            let may_run = self.failures().is_empty();
            self.visit(part, may_run);
        }
    }

    /// Runs parts that do not depend on each other. Only a failure before the first one stops them.
    pub fn each(&self, parts: &[Part]) {
        let may_run = self.failures().is_empty();
        for part in parts {
            self.visit(part, may_run);
        }
    }

    /// Fails with the error of each part that failed.
    pub fn finish(self) -> Result<()> {
        let failures = self.failures().join("\n");
        ensure!(failures.is_empty(), "{failures}");
        self.journal.map_or(Ok(()), Journal::finish)
    }

    fn visit(&self, Part { title, work }: &Part, may_run: bool) {
        if self.journal.as_ref().is_some_and(|journal| journal.passed_earlier(title)) {
            eprintln!("==> {title}: skipped, because it passed earlier on the same sources");
            return progress::record(title, Outcome::PassedEarlier);
        }
        if !may_run {
            return progress::record(title, Outcome::NotRun);
        }
        let mut result = progress::step(title, work);
        if let Some(journal) = &self.journal {
            let recorded = journal.record(title, result.is_ok());
            result = result.and(recorded);
        }
        if let Err(error) = result {
            eprintln!("==> {title} failed: {error:#}");
            self.failures().push(format!("{title}: {error:#}"));
        }
    }

    fn failures(&self) -> MutexGuard<'_, Vec<String>> {
        self.failures.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::resume::tests::Checkout;

    /// Runs a suite of two checks and two guests. Returns the parts that ran, and the verdict.
    fn run(journal: Option<Journal>, broken: &'static str) -> (Vec<&'static str>, bool) {
        let ran = Arc::new(Mutex::new(Vec::new()));
        let part = |title: &'static str| {
            let ran = Arc::clone(&ran);
            Part::new(title, move || {
                ran.lock().unwrap().push(title);
                ensure!(title != broken, "it is broken");
                Ok(())
            })
        };
        let runner = Runner::new(journal);
        runner.until_failure(&["lints", "units"].map(part));
        runner.each(&["guest", "node"].map(part));
        let passed = runner.finish().is_ok();
        (ran.lock().unwrap().clone(), passed)
    }

    #[test]
    fn a_failed_check_stops_the_suite_but_a_failed_guest_does_not() {
        assert_eq!(run(None, "lints"), (vec!["lints"], false));
        assert_eq!(run(None, "guest"), (vec!["lints", "units", "guest", "node"], false));
    }

    #[test]
    fn a_run_resumes_with_what_has_not_passed_and_starts_afresh_after_success() {
        let checkout = Checkout::new();
        let resume = |broken| run(Some(checkout.journal()), broken);
        assert_eq!(resume("units"), (vec!["lints", "units"], false));
        assert_eq!(resume("guest"), (vec!["units", "guest", "node"], false));
        assert_eq!(resume("nothing"), (vec!["guest"], true));
        assert_eq!(resume("nothing"), (vec!["lints", "units", "guest", "node"], true));
    }
}
