//! Starts the agent that is measured.

use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::probe::settle;
use crate::harness::Agent;

/// Under a soft limit of 1,024 descriptors. The rival needs more, to keep every file open.
pub fn launch(agent: &Agent) {
    restart_with(agent, "");
}

/// Starts the agent afresh, which makes it forget its fights.
pub fn restart(agent: &Agent) {
    restart_with(agent, "");
    settle(agent.pid(), Duration::from_millis(200));
}

pub fn restart_with(agent: &Agent, more_flags: &str) {
    agent.kill();
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, 1024, hard).unwrap();
    agent.launch_with_flags(more_flags);
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
}
