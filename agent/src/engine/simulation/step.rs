//! The things that can happen in the simulation, and how they are drawn.

use proptest::prelude::*;

/// An index picks among whatever there is at the time.
#[derive(Clone, Debug)]
pub enum Step {
    /// With `lies`, the hooks name a bystander's cgroup as the pod's.
    Start {
        pod: usize,
        size: i64,
        lies: Option<usize>,
    },
    Resize {
        container: usize,
        size: i64,
    },
    Exit(usize),
    /// Another process writes one of a container's files.
    Overwrite(usize, usize),
    /// The agent gets one of the runtime's calls that are under way.
    Hook(usize, Fate),
    /// The agent gets one of the kernel's events that are under way.
    Event(usize, Fate),
    /// The agent gets the newest Pod objects.
    PodObjects,
    /// The runtime answers a CRI query about every container.
    Cri,
    /// A worker does this many jobs. The other step happens at the given pause in its reconciles.
    Work(usize, Option<(usize, Box<Step>)>),
    /// The journal thread and the store thread do their work.
    Store,
    Wait(u64),
    Crash,
    /// An operator pauses the node, which no cgroup hears of before [`Step::Resolve`].
    PauseNode,
    PausePod(usize),
    Resume,
    Resolve,
    /// The policy gets one of several versions.
    Policy(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Once,
    Twice,
    Lost,
}

fn index() -> impl Strategy<Value = usize> {
    0..8_usize
}

fn fate() -> impl Strategy<Value = Fate> {
    prop_oneof![4 => Just(Fate::Once), 1 => Just(Fate::Twice), 1 => Just(Fate::Lost)]
}

fn step_without_work() -> impl Strategy<Value = Step> {
    let size = || prop::sample::select(&[1, 2, 4, 8][..]);
    let lies = prop::option::weighted(0.2, index());
    prop_oneof![
        3 => (0..3_usize, size(), lies).prop_map(|(pod, size, lies)| Step::Start { pod, size, lies }),
        3 => (index(), size()).prop_map(|(container, size)| Step::Resize { container, size }),
        2 => index().prop_map(Step::Exit),
        3 => (index(), index()).prop_map(|(container, file)| Step::Overwrite(container, file)),
        14 => (index(), fate()).prop_map(|(call, fate)| Step::Hook(call, fate)),
        8 => (index(), fate()).prop_map(|(event, fate)| Step::Event(event, fate)),
        2 => Just(Step::PodObjects),
        1 => Just(Step::Cri),
        2 => Just(Step::Store),
        2 => prop::sample::select(&[1, 3, 31, 130][..]).prop_map(Step::Wait),
        1 => Just(Step::Crash),
    ]
}

/// Draws the steps of an operator as well, after which the node need not end up as the policy says.
pub fn steps_with_operator() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        16 => step_without_work(),
        8 => Just(Step::Work(8, None)),
        2 => Just(Step::Wait(130)),
        1 => Just(Step::PauseNode),
        1 => index().prop_map(Step::PausePod),
        3 => Just(Step::Resume),
        1 => Just(Step::Resolve),
        2 => index().prop_map(Step::Policy),
    ];
    prop::collection::vec(step, 0..150)
}

pub fn steps() -> impl Strategy<Value = Vec<Step>> {
    let intruder = prop_oneof![4 => step_without_work(), 1 => Just(Step::Crash)].prop_map(Box::new);
    let work = (1..6_usize, prop::option::of((0..12_usize, intruder)));
    let step = prop_oneof![
        4 => step_without_work(),
        1 => work.prop_map(|(jobs, intruder)| Step::Work(jobs, intruder)),
    ];
    prop::collection::vec(step, 0..150)
}
