//! The state of one pod's check while a round takes it through the budgets and the webhooks.

use crate::gate::{Check, Demands, Wait};

/// The namespace and name of a rule object.
pub type ObjectKey = (String, String);

/// A check, with either the rules that it still has to pass or the reason why the pod must wait.
pub type Case<'a> = (&'a Check, Result<Demands, Wait>);
