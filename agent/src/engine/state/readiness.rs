//! What the agent waits for before `/readyz` succeeds.

use std::collections::HashSet;

use cgwarden_model::identity::ManagedId;

#[derive(Default)]
pub struct Readiness {
    /// The cgroups from the store that have not been reconciled since the agent started.
    unreconciled: HashSet<ManagedId>,
    /// Why the NRI plugin is not connected, while it is expected to be soon.
    nri_problem: Option<String>,
}

impl Readiness {
    pub fn await_reconciles(&mut self, ids: Vec<ManagedId>) {
        self.unreconciled = ids.into_iter().collect();
    }

    pub fn note_reconciled(&mut self, id: &ManagedId) {
        self.unreconciled.remove(id);
    }

    pub fn set_nri_problem(&mut self, problem: Option<String>) {
        self.nri_problem = problem;
    }

    pub fn awaits_nri(&self) -> bool {
        self.nri_problem.is_some()
    }

    /// Returns what the agent is still waiting for, as an error.
    pub fn check(&self) -> Result<(), String> {
        match (self.unreconciled.len(), &self.nri_problem) {
            (0, None) => Ok(()),
            (0, Some(problem)) => Err(format!("not connected to NRI: {problem}")),
            (left, _) => Err(format!("{left} restored cgroups are still to be verified")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::Ledger;

    #[test]
    fn the_agent_is_ready_after_its_first_pass_and_with_nri() {
        let ((ledger, ..), mut readiness) = (Ledger::example(), Readiness::default());
        readiness.await_reconciles(ledger.ids());
        readiness.set_nri_problem(Some("refused".into()));
        assert!(readiness.check().unwrap_err().starts_with("2 restored"));
        ledger.ids().iter().for_each(|id| readiness.note_reconciled(id));
        assert_eq!(readiness.check(), Err("not connected to NRI: refused".into()));
        readiness.set_nri_problem(None);
        assert_eq!(readiness.check(), Ok(()));
    }
}
