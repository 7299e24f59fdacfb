//! Reconciles against a model of the kernel, on a clock that the test moves.

use std::time::Duration;

use cgwarden_model::setting::{
    BySetting, Curve, File, Key, Limit, Node, Reading, Resources, Settings, State, Value,
};
use proptest::prelude::*;

use super::*;
use crate::{
    claims::{NodeContext, in_node_files},
    clock::Time,
    ledger::{CgroupState, ForeignWrite, RuntimeValues, Via, WindowChange, WindowKind},
};

const MI: i64 = 1 << 20;

struct Model {
    context: NodeContext,
    runtime: RuntimeValues,
    cgroup: CgroupState,
    files: Settings,
    /// Whether the kernel takes a state.
    accepts: Box<dyn Fn(&Settings) -> bool>,
    /// What the kernel shows after it has taken a text.
    shows: fn(&str) -> &str,
    now: Time,
    /// When each write was tried, and whether it worked.
    writes: Vec<(Time, File, bool)>,
    notes: Vec<Note>,
}

impl Model {
    fn new(node: Node, resources: &Resources) -> Self {
        let mut model = Self {
            context: NodeContext::example(node, &[]),
            runtime: RuntimeValues::default(),
            cgroup: CgroupState::default(),
            files: Settings::new(),
            accepts: Box::new(|_| true),
            shows: |text| text,
            now: Duration::from_secs(1000),
            writes: Vec::new(),
            notes: Vec::new(),
        };
        model.ask(resources);
        model.writes.clear();
        model
    }

    fn ask(&mut self, resources: &Resources) {
        self.resolve(resources);
        self.reconcile();
    }

    fn resolve(&mut self, resources: &Resources) {
        self.runtime.absorb(resources);
        let desired = self.context.example_desired(&NodeContext::example_subject(), &self.runtime);
        self.cgroup.set_desired(in_node_files(desired, self.context.node()), false, "");
    }

    fn read(&self, key: &Key) -> Value {
        self.files.get(key).cloned().unwrap_or_else(|| key.default_value())
    }

    fn reconcile(&mut self) {
        let closing = self.cgroup.window().is_some_and(|window| window.until <= self.now);
        let plan_context = PlanContext {
            closes_window: closing,
            ..self.context.plan_context(Curve::Linear, self.now)
        };
        let keys = self.cgroup.keys();
        let all = keys
            .iter()
            .flat_map(|key| key.file.companions())
            .copied()
            .map(Key::from)
            .chain(keys.clone());
        let level = all.map(|key| (key.clone(), Reading::Value(self.read(&key)))).collect();
        let observed = Observed { dirs: vec![level], ..Observed::default() };
        let decisions = decide(
            &self.cgroup,
            Resizer::Runtime(&self.runtime),
            &targets(&self.cgroup, keys, plan_context),
            &observed,
            plan_context,
        );
        let mut outcomes = BySetting::new();
        let steps = order(&decisions, &observed, plan_context);
        prepare(&mut self.cgroup, &decisions, &steps, &observed, plan_context);
        for WriteStep { key, text, .. } in steps {
            let mut next = self.files.clone();
            next.insert(key.clone(), key.read((self.shows)(&text)).unwrap());
            let accepted = (self.accepts)(&next);
            if accepted {
                self.files = next;
            }
            self.writes.push((self.now, key.file, accepted));
            outcomes.insert(
                key.clone(),
                if accepted { Ok(self.read(&key)) } else { Err(State::Refused.because("EINVAL")) },
            );
        }
        let notes = record(&mut self.cgroup, decisions, outcomes, &observed, plan_context);
        self.notes.extend(notes.into_iter().map(|(_, note)| note));
        if closing {
            self.cgroup.change_window(WindowChange::Remove, self.now);
        }
    }

    fn overwrite(&mut self, file: File, value: u64) {
        self.files.insert(file.into(), Value::number(value));
        self.reconcile();
    }

    /// Lets time pass, with a reconcile whenever one is asked for.
    fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(wake) = self.cgroup.next_deadline().filter(|wake| *wake <= end) {
            assert!(wake > self.now, "a reconcile asked to be repeated at once");
            self.now = wake;
            self.reconcile();
        }
        self.now = end;
    }

    fn state(&self, file: File) -> State {
        self.cgroup.status(&file.into()).unwrap().state
    }

    fn announced(&self) -> Vec<State> {
        self.notes
            .iter()
            .filter_map(|note| {
                if let Note::Became { status, .. } = note { Some(status.state) } else { None }
            })
            .collect()
    }

    fn drifts(&self) -> usize {
        self.notes.iter().filter(|note| matches!(note, Note::Drift { .. })).count()
    }
}

fn memory(mebibytes: i64) -> Resources {
    Resources { memory: mebibytes * MI, ..Resources::default() }
}

#[test]
fn a_refused_write_backs_off_says_so_once_and_recovers() {
    let mut model = Model::new(Node::example_v2(), &Resources::default());
    model.accepts = Box::new(|files| !files.contains_key(&File::MemoryMax.into()));
    model.ask(&Resources { cpu_shares: 512, ..memory(64) });
    model.wait(Duration::from_mins(5));

    let tries: Vec<_> =
        model.writes.iter().filter(|(_, file, _)| *file == File::MemoryMax).collect();
    let pauses: Vec<_> =
        tries.windows(2).map(|pair| pair[1].0.saturating_sub(pair[0].0).as_millis()).collect();
    // The jitter takes up to half off each delay.
    let longest = [250, 500, 1000, 2000, 4000, 8000, 16_000, 32_000]
        .into_iter()
        .chain(std::iter::repeat(60_000));
    assert!(pauses.len() >= 11, "{pauses:?}");
    assert!(
        pauses.iter().zip(longest).all(|(pause, most)| (most / 2..=most).contains(pause)),
        "{pauses:?}"
    );
    assert_eq!(
        (model.announced(), model.state(File::CpuWeight)),
        (vec![State::Refused], State::Enforced)
    );

    model.accepts = Box::new(|_| true);
    model.wait(Duration::from_mins(1));
    assert_eq!((model.announced(), model.drifts()), (vec![State::Refused, State::Enforced], 0));
    assert_eq!(model.cgroup.next_deadline(), None);
}

#[test]
fn a_write_of_the_desired_value_is_not_blamed_for_a_later_ones_drift() {
    for (text, is_blamed) in [("50000", false), ("50000 100000\n", false), ("7000", true)] {
        let resources =
            Resources { cpu_quota: 50_000, cpu_period: 100_000, ..Resources::default() };
        let (mut model, key) = (Model::new(Node::example_v2(), &resources), File::CpuMax.into());
        let write = ForeignWrite { time: model.now, writer: None, text: Some(text.into()) };
        model.cgroup.setting_mut(&key).foreign_write = Some(Box::new(write));
        model.files.insert(key.clone(), key.read("7000 100000").unwrap());
        model.reconcile();
        let Some(Note::Drift { foreign_write, .. }) = model.notes.pop() else { panic!("no drift") };
        assert_eq!(foreign_write.is_some(), is_blamed, "{text}");
    }
}

fn partition(kind: &str) -> Resources {
    let unified = [("cpuset.cpus.partition".into(), kind.into())].into();
    Resources { unified, ..Resources::default() }
}

fn with_invalid_root(text: &str) -> &str {
    if text == "root" { "root invalid (cpuset.cpus is empty)" } else { text }
}

#[test]
fn a_partition_that_the_kernel_calls_invalid_is_no_drift_and_its_tries_back_off() {
    let mut model = Model::new(Node::example_v2(), &partition("member"));
    model.shows = with_invalid_root;
    model.ask(&partition("root"));
    let other_reason = Value::Word("root invalid (Parent is not a partition root)".into());
    model.files.insert(File::Partition.into(), other_reason);
    model.wait(Duration::from_mins(5));
    assert!(model.writes.len() < 20, "{} writes", model.writes.len());
    assert_eq!(model.state(File::Partition), State::Refused);

    model.ask(&partition("member"));
    assert_eq!((model.state(File::Partition), model.drifts()), (State::Enforced, 0));
}

#[test]
fn a_partition_that_becomes_invalid_is_not_called_enforced() {
    let mut model = Model::new(Node::example_v2(), &partition("root"));
    model.shows = with_invalid_root;
    model.files.insert(File::Partition.into(), Value::Word(with_invalid_root("root").into()));
    model.reconcile();
    assert_eq!(model.state(File::Partition), State::Refused);
}

#[test]
fn a_blind_update_that_passes_through_a_value_ends_at_the_last() {
    let mut model = Model::new(Node::example_v2(), &memory(64));
    model.cgroup.change_window(WindowChange::Open(WindowKind::Blind), model.now);
    model.overwrite(File::MemoryMax, 128 << 20);
    model.resolve(&memory(128));
    // This comes before the adopted value has been verified.
    model.overwrite(File::MemoryMax, 64 << 20);
    assert_eq!(model.writes, []);
}

#[test]
fn a_fight_slows_to_one_repair_a_second_and_is_never_given_up() {
    let mut model = Model::new(Node::example_v2(), &memory(64));
    let start = model.now;
    for _ in 0..12_000 {
        model.overwrite(File::MemoryMax, 1 << 30);
        model.wait(Duration::from_millis(10));
    }
    assert_eq!(model.writes[9].0, start + Duration::from_millis(90));
    assert!(
        model.writes[9..].windows(2).all(|pair| pair[1].0 == pair[0].0 + Duration::from_secs(1))
    );
    assert_eq!(
        (model.writes.len(), model.drifts(), model.announced()),
        (129, 129, vec![State::Contested])
    );

    model.wait(Duration::from_secs(62));
    assert_eq!(
        (model.read(&File::MemoryMax.into()), model.state(File::MemoryMax)),
        (Value::number(64 << 20), State::Enforced)
    );
    model.overwrite(File::MemoryMax, 1 << 30);
    assert_eq!(model.writes.last().unwrap().0, model.now);
}

#[test]
fn in_an_update_the_old_value_stands_for_two_seconds_and_nothing_is_drift() {
    let mut model = Model::new(Node::example_v2(), &memory(64));
    model.cgroup.change_window(WindowChange::Open(WindowKind::Update), model.now);
    model.ask(&memory(96));
    model.wait(Duration::from_millis(1999));
    assert_eq!(model.writes, []);
    model.wait(Duration::from_millis(1));
    assert_eq!(model.read(&File::MemoryMax.into()), Value::number(96 << 20));

    for _ in 0..20 {
        model.overwrite(File::MemoryMax, 1 << 30);
    }
    model.wait(Duration::from_secs(28));
    assert_eq!((model.drifts(), model.announced(), model.cgroup.window()), (0, vec![], None));
    model.overwrite(File::MemoryMax, 1 << 30);
    assert_eq!((model.drifts(), model.read(&File::MemoryMax.into())), (1, Value::number(96 << 20)));
}

#[test]
fn nothing_is_written_between_the_runtimes_two_v1_memory_writes() {
    for (file, policy) in [(File::Memsw, "max: 50%"), (File::MemoryLimit, "max: 200%")] {
        let mut model = Model::new(Node::example_v1(), &Resources::default());
        model.context = NodeContext::example(
            Node::example_v1(),
            &[&format!("container: {{memory: {{{policy}}}}}")],
        );
        model.ask(&Resources { memory_and_swap: 64 * MI, ..memory(64) });
        model.writes.clear();
        model.cgroup.change_window(WindowChange::Open(WindowKind::Update), model.now);
        model.overwrite(file, 64 << 20);
        assert_eq!(model.writes, [], "{file}");
        model.wait(Duration::from_secs(2));
        assert_ne!(model.read(&file.into()), Value::number(64 << 20));
    }
}

#[test]
fn an_empty_cpuset_is_neither_written_nor_an_error() {
    let mut model = Model::new(Node::example_v2(), &Resources::default());
    model.ask(&Resources { cpus: String::new(), mems: " ".into(), ..Resources::default() });
    assert_eq!((model.writes.len(), model.notes.len(), model.cgroup.keys()), (0, 0, vec![]));
}

fn reply_input(context: &NodeContext, request: &Resources, runtime: RuntimeValues) -> ReplyInput {
    let desired = context.example_desired(&NodeContext::example_subject(), &runtime);
    ReplyInput {
        via: Via::Proxy,
        request: request.clone(),
        desired,
        runtime,
        in_force: None,
        is_cri_o: false,
    }
}

#[test]
fn a_reply_holds_back_what_could_fail_the_start() {
    let spec = "container: {memory: {max: 1Mi, high: 90%}, cpu: {idle: true}, unified: {pids.max: 2, io.max: '8:0 rbps=9'}}";
    let context = NodeContext::example(Node::example_v2(), &[spec]);
    let (request, mut runtime) =
        (Resources { memory_and_swap: 100 * MI, ..memory(100) }, RuntimeValues::default());
    runtime.absorb(&request);
    let input = reply_input(&context, &request, runtime);
    let present = |(key, _): (Key, _)| (key.clone(), Reading::Value(key.default_value()));
    let observed = Observed {
        parent: reply_needs(&input, context.node()).into_iter().map(present).collect(),
        ..Observed::default()
    };

    let edited = reply(&input, &observed, context.node(), Curve::Linear).resources;
    assert_eq!(
        edited,
        Resources { unified: [("memory.high".into(), "94371840".into())].into(), ..request }
    );
}

/// A v1 container with at most one CPU, whose pod has exactly one.
fn v1_resources() -> impl Strategy<Value = Resources> {
    let period = prop::sample::select(vec![10_000, 50_000, 100_000, 1_000_000]);
    (period, 0_i64..=10, 1_i64..100, 0_i64..100).prop_map(
        |(cpu_period, tenths, mebibytes, swap)| Resources {
            cpu_period,
            cpu_quota: if tenths == 0 { -1 } else { cpu_period * tenths / 10 },
            memory_and_swap: (mebibytes + swap) * MI,
            ..memory(mebibytes)
        },
    )
}

proptest! {
    #[test]
    fn v1_takes_every_step_from_any_values_to_any_others(sizes in prop::collection::vec(v1_resources(), 1..6)) {
        let mut model = Model::new(Node::example_v1(), &Resources::default());
        model.accepts = Box::new(|files| {
            let limit = |file: File| files.get(&file.into()).unwrap_or(&Key::from(file).default_value()).limit();
            let quota = limit(File::CfsQuota);
            (quota == Some(Limit::Max) || quota <= limit(File::CfsPeriod)) && limit(File::MemoryLimit) <= limit(File::Memsw)
        });
        for resources in &sizes {
            model.ask(resources);
            prop_assert!(model.writes.iter().all(|(_, _, accepted)| *accepted), "{:?}", model.writes);
            prop_assert_eq!(model.read(&File::Memsw.into()), Value::number(resources.memory_and_swap.cast_unsigned()));
            prop_assert!(model.cgroup.keys().iter().all(|key| model.state(key.file) == State::Enforced));
        }
    }

    /// The proxy hands each reply back, with kubelet's changes laid over it.
    #[test]
    fn a_percentage_never_compounds(percent in 20_i64..300, resizes in prop::collection::vec(prop::option::of(100_i64..200), 1..8)) {
        let context = NodeContext::example(Node::example_v2(), &[&format!("container: {{memory: {{max: {percent}%}}}}")]);
        let (mut cached, mut asked, mut runtime) = (Resources { memory_and_swap: 110 * MI, ..memory(100) }, 100 * MI, RuntimeValues::default());
        for resize in [None].into_iter().chain(resizes) {
            // A resize to the very value of our reply cannot be told from its echo.
            if let Some(size) = resize.map(|size| size * MI).filter(|size| *size != cached.memory) {
                (asked, cached.memory) = (size, size);
                cached.memory_and_swap = if runtime.replied_swap_total == 0 { size + 10 * MI } else { cached.memory_and_swap };
            }
            runtime.absorb(&cached);
            Reply { resources: cached, runtime, .. } = reply(&reply_input(&context, &cached, runtime), &Observed::default(), context.node(), Curve::Linear);
            prop_assert_eq!(&runtime.requested[&File::MemoryMax.into()], &Value::number(asked.cast_unsigned()));
            // A limit above kubelet's is written directly.
            let expected = (asked * percent / 100 / 4096 * 4096).min(asked);
            prop_assert_eq!((cached.memory, cached.memory_and_swap), (expected, expected + 10 * MI));
        }
    }
}
