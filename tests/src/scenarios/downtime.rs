//! Resizes that happen while the agent is down, to sizes that collide with its earlier replies.
//!
//! A policy halves the CPU quota. In none of these scenarios can the new size be an edit of the
//! agent's coming back, because the agent has seen the runtime replace that edit.

use crate::harness::{Agent, Container, Cri, Resources, Runtime, files, usual};

super::scenarios! {
    a_missed_resize_to_double_is_halved,
    a_missed_resize_to_a_replaced_reply_is_halved,
    a_reply_that_a_missed_resize_replaced_is_no_longer_an_echo,
}

fn start() -> (Agent, Cri) {
    let agent = Agent::prepare("");
    agent.write_policy("p", "container: {cpu: {limit: 50%}}");
    let cri = Cri::serve(&agent);
    agent.launch(None);
    (agent, cri)
}

/// Starts a container with a quota of 80000, to which the agent replies 40000.
fn run<'a>(agent: &'a Agent, cri: &Cri) -> Container<'a> {
    let resources = Resources { cpu_quota: 80_000, ..usual() };
    let app = agent.pod("web").container("app", resources, Runtime::default()).started();
    cri.store(&app);
    app.expect(files().quota, 40_000);
    app
}

fn quota(cpu_quota: i64) -> Resources {
    Resources { cpu_quota, ..Resources::default() }
}

fn resize_while_down(agent: &Agent, cri: &Cri, app: &mut Container<'_>, cpu_quota: i64) {
    agent.terminate();
    app.update_unannounced(&quota(cpu_quota));
    cri.store(app);
    agent.launch(None);
}

fn a_missed_resize_to_double_is_halved() {
    let (agent, cri) = start();
    let mut app = run(&agent, &cri);
    resize_while_down(&agent, &cri, &mut app, 160_000);
    app.expect(files().quota, 80_000);
}

fn a_missed_resize_to_a_replaced_reply_is_halved() {
    let (agent, cri) = start();
    let mut app = run(&agent, &cri);
    app.update(&quota(120_000));
    cri.store(&app);
    app.wait_for_window();
    // This restart makes the agent ask CRI, which shows that the runtime took the reply of 60000.
    agent.terminate();
    agent.launch(None);
    app.assert_drift_count(0);
    assert_eq!(app.read(files().quota), "60000");

    resize_while_down(&agent, &cri, &mut app, 40_000);
    app.expect(files().quota, 20_000);
}

fn a_reply_that_a_missed_resize_replaced_is_no_longer_an_echo() {
    let (agent, cri) = start();
    let mut app = run(&agent, &cri);
    resize_while_down(&agent, &cri, &mut app, 120_000);
    app.expect(files().quota, 60_000);

    // The runtime now holds 120000, so it cannot be handing back the old reply of 40000.
    app.update(&quota(40_000));
    assert_eq!(app.read(files().quota), "20000");
}
