//! Scenarios on the real cluster. They share one agent, so they run one after another.

mod api;
mod neighbours;
mod operator;
mod rollouts;
mod settings;

use std::{panic, time::Instant};

use libtest_mimic::{Arguments, ColorSetting, Trial};

use super::cluster::{install, show_logs};

macro_rules! listed {
    ($($scenario:path,)*) => { [$((stringify!($scenario), $scenario as fn()),)*] };
}

/// The first installs the chart, and the last two change its values and remove it.
pub fn run(filter: Option<&String>) -> bool {
    let mut scenarios = Vec::from(listed![
        api::the_chart_installs_in_audit_mode_and_upgrades_to_enforce,
        api::the_crd_validates_explains_and_reports,
        api::labels_requests_and_annotations_count,
        api::an_oom_kill_shows_on_the_pod_and_in_prometheus,
        operator::every_dashboard_query_has_data,
        operator::with_pod_lets_a_pod_use_more_than_its_limit_across_a_restart,
        settings::a_policy_reaches_running_and_new_pods_and_leaves_no_trace,
        settings::starts_and_resizes_are_not_drift,
        settings::systemd_is_told_of_live_changes,
        settings::values_survive_resizes_reloads_and_restarts,
        settings::a_percentage_does_not_compound_without_the_database,
        rollouts::three_agents_keep_one_budget,
        rollouts::a_real_pod_has_its_readiness_gate_and_its_floor,
        api::policies_hold_while_the_api_server_is_away,
        neighbours::a_plugin_that_sets_other_fields_works_beside_us,
        neighbours::direct_only_and_koordinator_work_beside_a_plugin_that_sets_ours,
        operator::the_chart_pauses_and_restores_the_fleet_before_an_uninstall,
    ]);
    let first = scenarios[0].0;
    scenarios.retain(|(name, _)| filter.is_none_or(|filter| name.contains(filter)));
    if scenarios.first().expect("no scenario has that in its name").0 != first {
        install("");
    }
    let trial = |(name, run): (&str, fn())| {
        let is_needless = name.contains("systemd") && !super::Flavor::get().has_systemd_driver;
        let name =
            format!("{name}{}", if is_needless { " (needs the systemd driver)" } else { "" });
        let trial = Trial::test(name, move || {
            let started = Instant::now();
            let result = panic::catch_unwind(run).map_err(|_| {
                show_logs();
                "see above".into()
            });
            print!("{} s, ", started.elapsed().as_secs());
            result
        });
        trial.with_ignored_flag(is_needless)
    };
    let arguments = Arguments {
        test_threads: Some(1),
        color: Some(ColorSetting::Never),
        ..Arguments::default()
    };
    !libtest_mimic::run(&arguments, scenarios.into_iter().map(trial).collect()).has_failed()
}
