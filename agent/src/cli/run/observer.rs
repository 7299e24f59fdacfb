//! Starts the observer that the flags ask for, and looks after its pins.

use anyhow::{Context, bail};

use super::flags::{Pin, Run};
use crate::{
    cgroup::Tree,
    engine::Engine,
    observer::{Attached, Combined, PinDir},
};

pub fn start(
    flags: &Run,
    tree: &Tree,
    pins: Option<&PinDir>,
    warnings: &mut Vec<String>,
) -> anyhow::Result<Combined> {
    let used_pins = pins.filter(|_| flags.pin == Pin::Auto);
    let attached = Attached::new(tree, flags.observer, flags.event_buffer, used_pins);
    // Otherwise the pins of an agent that fails to start again and again would pile up.
    if let Some(Err(error)) = pins.map(PinDir::remove_earlier) {
        warnings.push(format!("cannot remove the pins of an earlier agent: {error}"));
    }
    if let Some(problem) = &attached.pin_problem {
        warnings.push(format!("writers and victims may go unnamed during a restart: {problem}"));
    }
    for choice in attached.choices.iter().filter(|choice| choice.mechanism.is_none()) {
        if let Some(reason) = &choice.reason
            && !flags.observer.allows_fallback()
        {
            bail!("cannot start the eBPF observer for {}: {}", choice.feature.name(), reason.text);
        }
        warnings.extend(choice.warning());
    }
    let on_log_error = |error| {
        warnings.push(format!(
            "cannot read /dev/kmsg, so OOM kills are counted but their victims not named: {error}"
        ));
    };
    Combined::new(attached, !tree.is_plain_folder(), on_log_error)
        .context("cannot start the inotify observer")
}

/// Removes all pins unless they are to be kept. A restored node keeps none.
pub fn remove_unneeded_pins(
    engine: &Engine,
    pins: Option<&PinDir>,
    keeps_pins: bool,
    warnings: &mut Vec<String>,
) {
    if (!keeps_pins || engine.read(|state| state.context.mode().restores()))
        && let Some(Err(error)) = pins.map(PinDir::remove_all)
    {
        warnings.push(format!("cannot remove the observer's pins: {error}"));
    }
}
