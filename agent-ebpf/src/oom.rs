//! Reports OOM kills. A record carries paths, so the agent can attribute a kill after the victim's
//! cgroup is gone.
//!
//! All four hooks run in the task that hit the limit, nested like this:
//! `oom_kill_process` { for each victim `__oom_kill_process` { `mark_victim` } }.
//! `mark_victim` also fires outside that nesting, for tasks that are exiting anyway.

use aya_ebpf::{
    helpers::{bpf_get_current_pid_tgid, generated::bpf_ktime_get_ns},
    macros::{fentry, fexit, kprobe, kretprobe, map, raw_tracepoint},
    maps::HashMap,
    programs::{FEntryContext, FExitContext, ProbeContext, RawTracePointContext, RetProbeContext},
};
use cgwarden_common::{OomEnd, Victim, kind};

use crate::{
    diagnostics,
    kernel::{Cgroup, Node, Task, field, parameter, register},
    ring,
};

/// One run of the OOM killer.
#[derive(Clone, Copy)]
struct Incident {
    /// The time at which the run began, which serves as its id.
    id: u64,
    /// The directory of the cgroup whose limit was hit, or 0 if the node ran out of memory.
    limited: u64,
    /// 1 if only some NUMA nodes ran out of memory.
    is_numa: u64,
    /// The task that is being killed, or 0 before the first kill.
    killing: u64,
}

/// The incidents in progress, keyed by the task that runs the OOM killer. The map can be small,
/// because the kernel's `oom_lock` admits one such task at a time.
#[map]
static INCIDENTS: HashMap<u64, Incident> = HashMap::with_max_entries(16, 0);

#[fentry(function = "oom_kill_process")]
fn oom_begin(ctx: FEntryContext) -> i32 {
    begin(ctx.arg(0));
    0
}

#[kprobe]
fn oom_begin_kprobe(ctx: ProbeContext) -> u32 {
    begin(register(&ctx, parameter!(first_argument)));
    0
}

/// Opens an incident for a `struct oom_control *`.
#[inline(always)]
fn begin(control: u64) {
    let memcg: u64 = field(control, parameter!(oom_control_memcg));
    let limited = if memcg == 0 {
        0
    } else {
        let css = memcg + u64::from(parameter!(mem_cgroup_css));
        Cgroup::of_state(css).directory().0
    };
    // In `enum oom_constraint`, 1 is a cpuset and 2 is a memory policy.
    let constraint: u32 = field(control, parameter!(oom_control_constraint));
    let incident = Incident {
        // SAFETY: the helper takes no arguments.
        id: unsafe { bpf_ktime_get_ns() },
        limited,
        is_numa: u64::from(matches!(constraint, 1 | 2)),
        killing: 0,
    };
    if let Err(errno) = INCIDENTS.insert(bpf_get_current_pid_tgid(), incident, 0) {
        ring::count_lost();
        diagnostics::untracked_oom(errno);
    }
}

#[fentry(function = "__oom_kill_process")]
fn oom_kill(ctx: FEntryContext) -> i32 {
    note_kill(ctx.arg(0));
    0
}

#[kprobe]
fn oom_kill_kprobe(ctx: ProbeContext) -> u32 {
    note_kill(register(&ctx, parameter!(first_argument)));
    0
}

#[inline(always)]
fn note_kill(task: u64) {
    if let Some(incident) = INCIDENTS.get_ptr_mut(bpf_get_current_pid_tgid()) {
        // SAFETY: only the running task touches its entry.
        unsafe { (*incident).killing = task };
    }
}

#[raw_tracepoint(tracepoint = "mark_victim")]
fn mark_victim(ctx: RawTracePointContext) -> i32 {
    let Some(incident) = current_incident() else {
        return 0;
    };
    if parameter!(sees_kills) == 1 && incident.killing == 0 {
        return 0;
    }
    let task = Task(if parameter!(victim_is_task) == 1 { ctx.arg(0) } else { incident.killing });
    ring::send(|record: &mut Victim| {
        record.kind = kind::VICTIM;
        record.incident = incident.id;
        record.is_numa = incident.is_numa;
        task.describe(&mut record.process);
        let cgroup = task.cgroup(parameter!(css_set_memory));
        cgroup.directory().path(&mut record.cgroup);
        if incident.limited == 0 {
            record.limited.len = 0;
            record.limited.complete = 0;
        } else {
            Node(incident.limited).path(&mut record.limited);
        }
    });
    0
}

#[fexit(function = "oom_kill_process")]
fn oom_end(_ctx: FExitContext) -> i32 {
    end();
    0
}

#[kretprobe]
fn oom_end_kprobe(_ctx: RetProbeContext) -> u32 {
    end();
    0
}

#[inline(always)]
fn end() {
    if let Some(incident) = current_incident() {
        // The removal cannot fail: the entry was just found, and only this task removes it.
        let _ = INCIDENTS.remove(bpf_get_current_pid_tgid());
        ring::send(|record: &mut OomEnd| {
            record.kind = kind::OOM_END;
            record.incident = incident.id;
        });
    }
}

#[inline(always)]
fn current_incident() -> Option<Incident> {
    // SAFETY: only the running task touches its entry, and the value is copied at once.
    unsafe { INCIDENTS.get(bpf_get_current_pid_tgid()) }.copied()
}
