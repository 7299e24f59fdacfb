//! Scenarios on the real cluster. They share one agent, so they run one after another.

mod api;
mod denials;
mod endurance;
mod fleet;
mod kubernetes;
mod layouts;
mod manual;
mod neighbours;
mod operator;
mod outcomes;
mod overrides;
mod rollouts;
mod safeguards;
mod settings;
mod upgrade;

use std::{panic, time::Instant};

use libtest_mimic::{Arguments, ColorSetting, Trial};

use super::{
    Flavor, Layout,
    cluster::{install, show_logs},
};
use crate::heartbeat::{Activity, NODE_LIMIT, SLOW_LIMIT};

/// What a scenario needs. Where the node lacks that, the scenario is listed as ignored, with the reason.
#[derive(Clone, Copy)]
enum Needs {
    Nothing,
    Systemd,
    /// The scenario does not depend on the runtime, so it only runs on the current node.
    OneNode,
    /// The scenario takes minutes. It runs with `--all`, on the current node.
    Time,
    /// The scenario takes minutes. It runs with `--all`, on each node.
    TimeOnEach,
    /// The scenario takes minutes. It runs with `--all`, on each node with the systemd driver.
    TimeAndSystemd,
    /// The scenario takes minutes. It runs with `--all`, on the nodes `v1` and `kind` too.
    TimeOnEveryLayout,
    /// The scenario only runs on the nodes `v1` and `kind`.
    OtherLayout,
}

macro_rules! listed {
    ($($module:ident::$name:ident $(needs $needs:ident)?,)*) => {
        [$((concat!(stringify!($module), "::", stringify!($name)), $module::$name as fn(), [$(Needs::$needs,)? Needs::Nothing][0]),)*]
    };
}

/// Runs the scenarios in order, and returns whether all passed. The first scenario installs the chart,
/// and the last four change its values or remove it.
pub fn run(arguments: &[String]) -> bool {
    let mut scenarios = Vec::from(listed![
        api::the_chart_installs_in_audit_mode_and_upgrades_to_enforce,
        api::the_crd_validates_explains_and_reports needs OneNode,
        api::a_misspelt_key_is_refused_or_invalid needs OneNode,
        api::labels_requests_and_annotations_count needs OneNode,
        api::an_oom_kill_shows_on_the_pod_and_in_prometheus,
        operator::every_dashboard_query_has_data needs Time,
        operator::with_pod_lets_a_pod_use_more_than_its_limit_across_a_restart needs TimeOnEach,
        settings::a_policy_reaches_running_and_new_pods_and_leaves_no_trace,
        settings::starts_and_resizes_are_not_drift,
        settings::systemd_is_told_of_live_changes needs Systemd,
        settings::values_survive_resizes_reloads_and_restarts,
        settings::a_percentage_does_not_compound_without_the_database,
        safeguards::the_status_is_the_same_with_and_without_a_policy,
        safeguards::a_pod_with_idle_and_burst_is_resized,
        safeguards::a_device_that_a_hook_has_added_stays needs Systemd,
        safeguards::oom_group_false_is_enforced_only_if_the_container_survives needs TimeAndSystemd,
        safeguards::a_missed_resize_to_an_earlier_reply_is_no_drift needs TimeOnEach,
        safeguards::a_container_without_a_quota_gets_none_back needs Time,
        outcomes::a_boosted_pod_gets_its_limit_back_at_ready,
        outcomes::a_stall_shows_on_the_pod needs Time,
        outcomes::a_pod_with_derived_values_is_resized_up_and_down needs TimeOnEach,
        outcomes::protection_reaches_kubepods_survives_kubelet_and_is_restored needs TimeOnEach,
        denials::a_pod_starts_is_resized_and_stops_under_deny_through_restarts needs TimeOnEveryLayout,
        denials::a_write_and_a_kill_while_the_agent_is_away_are_named needs TimeOnEveryLayout,
        overrides::a_namespaces_user_gets_what_the_policy_allows_and_no_more needs OneNode,
        overrides::an_override_outlasts_restarts_and_expires_with_the_api_server_away needs Time,
        fleet::the_status_and_the_plugin_cover_several_nodes_and_a_dead_one needs Time,
        fleet::enforcement_and_valid_do_not_need_the_controller needs Time,
        fleet::the_plugin_reaches_the_agent_with_each_command needs Time,
        rollouts::three_agents_keep_one_budget needs Time,
        rollouts::a_real_pod_has_its_readiness_gate_and_its_floor needs Time,
        api::policies_hold_while_the_api_server_is_away needs Time,
        kubernetes::pod_level_resources needs Time,
        kubernetes::a_native_sidecar needs Time,
        kubernetes::an_ephemeral_container needs Time,
        kubernetes::the_static_cpu_manager needs Time,
        kubernetes::kubelets_memory_qos needs Time,
        layouts::a_policy_lasts_through_resizes_and_restarts_and_is_restored needs OtherLayout,
        layouts::a_kill_at_a_policys_limit_names_the_process_and_says_that_the_container_died needs OtherLayout,
        neighbours::a_plugin_that_sets_other_fields_works_beside_us,
        operator::restore_does_not_wait_for_a_unit_that_systemd_lacks needs OneNode,
        endurance::the_program_from_cargo_install_does_the_main_job needs Time,
        endurance::twelve_restarts_and_an_outage_lose_no_setting_and_fail_no_pod needs Time,
        neighbours::direct_only_and_koordinator_work_beside_a_plugin_that_sets_ours needs TimeOnEach,
        operator::the_chart_pauses_and_restores_the_fleet_before_an_uninstall needs TimeOnEach,
        upgrade::the_first_release_upgrades_with_its_values needs Time,
        manual::install_operate_and_uninstall_as_written needs Time,
    ]);
    let (flags, filters): (Vec<_>, Vec<_>) =
        arguments.iter().partition(|argument| *argument == "--include-ignored");
    let (first, flavor) = (scenarios[0].0, Flavor::get());
    scenarios.retain(|(name, ..)| {
        filters.is_empty() || filters.iter().any(|filter| name.contains(*filter))
    });
    let is_usual = flavor.layout == Layout::Usual;
    if scenarios.first().expect("no scenario has that in its name").0 != first || !is_usual {
        let _activity = Activity::begin("the chart's installation", NODE_LIMIT);
        install("");
    }
    let trial = |(name, run, needs): (&'static str, fn(), Needs)| {
        let lacking = match needs {
            Needs::OtherLayout if is_usual => " (runs on the nodes v1 and kind)",
            Needs::TimeOnEveryLayout if flags.is_empty() => " (needs --all)",
            Needs::OtherLayout | Needs::TimeOnEveryLayout => "",
            _ if !is_usual => " (runs on the other nodes)",
            Needs::Systemd | Needs::TimeAndSystemd if !flavor.has_systemd_driver => {
                " (needs the systemd driver)"
            }
            Needs::OneNode | Needs::Time if !flavor.is_current() => " (runs on the current node)",
            Needs::Time | Needs::TimeOnEach | Needs::TimeAndSystemd if flags.is_empty() => {
                " (needs --all)"
            }
            _ => "",
        };
        let is_slow = matches!(
            needs,
            Needs::Time | Needs::TimeOnEach | Needs::TimeAndSystemd | Needs::TimeOnEveryLayout
        );
        let trial = Trial::test(format!("{name}{lacking}"), move || {
            let _activity = Activity::begin(name, if is_slow { SLOW_LIMIT } else { NODE_LIMIT });
            let started = Instant::now();
            let result = panic::catch_unwind(run).map_err(|_| {
                show_logs();
                "see above".into()
            });
            print!("{} s, ", started.elapsed().as_secs());
            result
        });
        trial.with_ignored_flag(!lacking.is_empty())
    };
    let arguments = Arguments {
        test_threads: Some(1),
        color: Some(ColorSetting::Never),
        ..Arguments::default()
    };
    !libtest_mimic::run(&arguments, scenarios.into_iter().map(trial).collect()).has_failed()
}
