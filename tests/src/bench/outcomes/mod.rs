//! What a policy does for a workload: each one runs with no policy, with the policy, and in its best
//! case, interleaved in one run.

mod chart;
mod cpu;
mod memory;
mod outcome;
mod pods;

use self::outcome::Outcome;
use crate::harness::Agent;

pub fn run() {
    let agent = Agent::start("--tiers");
    pods::write_policies(&agent);
    super::table::describe_machine("Outcomes");
    println!(
        "| Workload | No policy | Policy | Best case | Target | Met |\n|---|---|---|---|---|---|"
    );
    let workloads =
        [cpu::spikes, memory::cache, cpu::beside_batch, memory::leak, memory::reader, cpu::start];
    let outcomes: Vec<Outcome> =
        workloads.into_iter().flat_map(|run| run(&agent)).inspect(Outcome::print).collect();
    println!("\nguest file: outcomes.svg {}", chart::draw(&outcomes).unwrap());
}
