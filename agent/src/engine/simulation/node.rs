//! The simulated node: kubelet, the runtime, the cgroup tree and the agent's threads.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    panic::{self, AssertUnwindSafe},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use cgwarden_common::CgroupId;
use cgwarden_model::{
    identity::{ContainerId, Level, ManagedId, PodPath, PodUid, Writer},
    policy::{Amounts, Annotations, Declared, Loaded, PodSpec},
    setting::Resources,
};

use super::{
    kernel::Kernel,
    step::{Fate, Step},
};
use crate::{
    cgroup::Tree,
    claims::NodeOptions,
    clock::{Clock, Time},
    engine::{
        Config, Engine, cluster, cri, flush, hooks, policies,
        reconcile::Runner,
        start,
        worker::{self, Round},
    },
    ledger::{ContainerInfo, PodInfo, PodObject, RuntimeEvent, Stage, Via},
    observer::Event,
    plan::Pause,
    store::{Commit, Database},
};

pub const POLICY: &str = "{apiVersion: cgwarden.io/v1alpha1, kind: CgroupPolicy, metadata: {name: p},
    spec: {selector: {}, container: {memory: {max: 50%}, unified: {pids.max: 64}}, pod: {unified: {pids.max: 99}}}}";
pub const FILES: [(&str, &str); 3] =
    [("cpu.max", "max 100000"), ("memory.max", "max"), ("pids.max", "max")];
/// No hook is about these cgroups, but some hooks name one of them as their pod's.
pub const BYSTANDERS: [&str; 5] =
    ["", "kubepods", "system.slice", "kubepods/podstranger", "kubepods/podstranger/c0"];

/// A container as kubelet has it.
#[derive(Clone)]
pub struct Running {
    pub pod: PodInfo,
    pub directory: String,
    /// Its limits are this many hundredths of a CPU, and this many times 64 MiB.
    pub size: i64,
}

pub struct Node {
    folder: tempfile::TempDir,
    time: Arc<Mutex<Time>>,
    /// Whether the runtime calls the agent through the proxy or through NRI.
    via: Via,
    pub engine: Engine,
    pub kernel: Kernel,
    pub running: BTreeMap<String, Running>,
    hooks: Vec<RuntimeEvent>,
    events: Vec<Event>,
    steps_taken: usize,
}

/// Ends a reconcile in which the agent has crashed.
struct Crashed;

/// Runs reconciles, and takes one other step in the middle of them.
struct Interleaver<'a> {
    node: &'a mut Node,
    /// How many pauses are still to pass, and the step.
    intruder: Option<(usize, &'a Step)>,
}

impl Runner for Interleaver<'_> {
    fn wait_for(&mut self, _: Commit) -> bool {
        self.node.commit();
        true
    }

    fn spawn_replacement(&mut self, _: &ManagedId) {}

    fn between_steps(&mut self) {
        match &mut self.intruder {
            Some((0, step)) => {
                let step = *step;
                self.intruder = None;
                self.node.take(step);
                if matches!(step, Step::Crash) {
                    panic::resume_unwind(Box::new(Crashed));
                }
            }
            Some((pauses, _)) => *pauses -= 1,
            None => {}
        }
    }
}

pub fn writer() -> Writer {
    let (comm, parent, cgroup) = Default::default();
    Writer { pid: 7, comm, uid: 0, parent, parent_pid: 1, cgroup }
}

fn make_cgroup(directory: &Path) {
    fs::create_dir_all(directory).unwrap();
    for (file, value) in FILES.into_iter().chain([
        ("cgroup.events", "populated 1"),
        ("cgroup.controllers", ""),
        ("memory.current", "0"),
        ("pids.current", "0"),
    ]) {
        fs::write(directory.join(file), value).unwrap();
    }
}

impl Running {
    fn resources(&self) -> Resources {
        Resources {
            cpu_quota: self.size * 1000,
            cpu_period: 100_000,
            memory: self.size << 26,
            ..Resources::default()
        }
    }

    fn info(&self, id: &str) -> ContainerInfo {
        let (pod, resources) = (Some(self.pod.clone()), Some(self.resources()));
        ContainerInfo {
            id: ContainerId::new(id).unwrap(),
            pod,
            name: id.into(),
            attempt: 0,
            resources,
            created: None,
            subgroup: None,
        }
    }

    fn declared(&self, name: &str) -> Declared {
        let size = self.size.cast_unsigned();
        let limits =
            Amounts { cpu: Some(size * 10), memory: Some(size << 26), ..Amounts::default() };
        Declared { name: name.into(), limits, ..Declared::default() }
    }
}

impl Node {
    pub fn new(via: Via) -> Self {
        // The back-off's jitter is drawn from this thread's generator.
        fastrand::seed(1);
        let (folder, time) =
            (tempfile::tempdir().unwrap(), Arc::new(Mutex::new(Time::from_secs(1))));
        for directory in BYSTANDERS {
            make_cgroup(&folder.path().join("tree").join(directory));
        }
        let (engine, kernel) = Self::boot(folder.path(), &time, POLICY, true);
        let (running, hooks, events) = Default::default();
        let node =
            Self { folder, time, via, engine, kernel, running, hooks, events, steps_taken: 0 };
        node.connect();
        node
    }

    fn boot(
        folder: &Path,
        time: &Arc<Mutex<Time>>,
        policy: &str,
        has_cri: bool,
    ) -> (Engine, Kernel) {
        let (database, restored, problems) = Database::open(folder, "boot", u32::MAX);
        assert_eq!(problems, [] as [&str; 0]);
        let config = Config {
            node: NodeOptions::default(),
            resync: Duration::from_hours(1000),
            gc_grace: Duration::from_secs(10),
            linger: Duration::from_mins(1),
            hook_timeout: Duration::ZERO,
            max_containers: 1000,
            host_root: folder.into(),
            systemd_sockets: Vec::new(),
            rollout_settle: Duration::ZERO,
        };
        let (time, kernel) = (Arc::clone(time), Kernel::default());
        let clock = Clock::new(move || *time.lock().unwrap());
        let tree = Tree::open(Some(&folder.join("tree"))).unwrap();
        let engine =
            Engine::new(config, clock, tree, Box::new(kernel.clone()), (database, restored))
                .unwrap();
        policies::load_files(&engine, vec![Loaded::parse("p", policy.as_bytes())]);
        cri::set_has_cri(&engine, has_cri);
        start::queue_first_pass(&engine);
        (engine, kernel)
    }

    /// Kills the agent, which loses whatever it has not committed, and starts another.
    pub fn restart(&mut self, policy: &str, has_cri: bool) {
        (self.engine, self.kernel) = Self::boot(self.folder.path(), &self.time, policy, has_cri);
        self.events.clear();
        self.connect();
    }

    /// Connects the NRI plugin, which is told of every running container.
    fn connect(&self) {
        if self.via == Via::Nri {
            self.list_containers(Via::Nri);
            cri::set_nri(&self.engine, Ok(()));
        }
    }

    fn list_containers(&self, via: Via) {
        let listed = self.running.iter().map(|(id, container)| (Stage::Found, container.info(id)));
        hooks::handle_all(&self.engine, via, &listed.collect::<Vec<_>>());
    }

    fn commit(&self) {
        drop(self.engine.commit());
        self.engine.store().commit_submitted(|_| panic!("a commit failed"));
    }

    fn path(&self, directory: &str) -> PathBuf {
        self.folder.path().join("tree").join(directory)
    }

    pub fn read(&self, directory: &str) -> [String; 3] {
        FILES.map(|(file, _)| {
            fs::read_to_string(self.path(directory).join(file)).unwrap().trim().into()
        })
    }

    fn emit(&mut self, directory: &str, event: impl FnOnce(CgroupId) -> Event) {
        let id =
            CgroupId { hierarchy: 0, inode: fs::metadata(self.path(directory)).unwrap().ino() };
        if self.kernel.ring().watched.contains(&id) {
            self.events.push(event(id));
        }
    }

    fn write(&mut self, directory: &str, file: &str, value: &str) {
        fs::write(self.path(directory).join(file), value).unwrap();
        let (time, writer) = (Some(self.engine.clock().now()), Some(writer()));
        let (file, text) = (file.into(), Some(value.into()));
        self.emit(directory, |cgroup| Event::Written { cgroup, file, time, writer, text });
    }

    /// The runtime writes what kubelet asked for, as if each reply had come too late.
    fn write_as_runtime(&mut self, id: &str, container: Running) {
        let Resources { cpu_quota, memory, .. } = container.resources();
        self.write(&container.directory, "cpu.max", &format!("{cpu_quota} 100000"));
        self.write(&container.directory, "memory.max", &memory.to_string());
        self.running.insert(id.into(), container);
    }

    fn pick(&self, index: usize) -> Option<(String, Running)> {
        let (id, container) = self.running.iter().nth(index.checked_rem(self.running.len())?)?;
        Some((id.clone(), container.clone()))
    }

    /// Sends the calls for these stages. The proxy has no call for the two that only NRI reports.
    fn call(&mut self, id: &str, container: &Running, stages: &[Stage]) {
        for stage in stages {
            if self.via == Via::Nri || !matches!(stage, Stage::Configured | Stage::Updated) {
                self.hooks.push(RuntimeEvent::Container(*stage, container.info(id)));
            }
        }
    }

    fn start(&mut self, pod: usize, size: i64, lies: Option<usize>) {
        let (id, uid) =
            (format!("c{}", self.steps_taken), PodUid::new(&format!("u{pod}")).unwrap());
        let parent = format!("kubepods/pod{uid}");
        if !self.path(&parent).exists() {
            make_cgroup(&self.path(&parent));
        }
        let named_parent = lies.map_or(&*parent, |index| BYSTANDERS[index % BYSTANDERS.len()]);
        let path = PodPath::new(named_parent, &uid).ok();
        let pod = PodInfo { name: uid.to_string(), uid, path, ..PodInfo::example() };
        let container = Running { pod: pod.clone(), directory: format!("{parent}/{id}"), size };
        let (name, resources) = (id.clone(), Some(container.resources()));
        let known_id = (self.via == Via::Nri).then(|| ContainerId::new(&id).unwrap());
        self.hooks.push(RuntimeEvent::Creating { pod, name, attempt: 0, id: known_id, resources });
        self.call(&id, &container, &[Stage::Starting, Stage::Configured, Stage::Started]);
        make_cgroup(&self.path(&container.directory));
        self.emit(&parent, |parent| Event::Created { parent, name: id.clone() });
        self.write_as_runtime(&id, container);
    }

    fn exit(&mut self, id: &str, container: &Running) {
        self.running.remove(id);
        self.call(id, container, &[Stage::Stopped]);
        self.remove(&container.directory);
        if self.running.values().all(|other| other.pod.uid != container.pod.uid) {
            self.hooks.push(RuntimeEvent::PodStopped(container.pod.uid.clone()));
            self.remove(container.directory.rsplit_once('/').unwrap().0);
        }
    }

    /// Moves a directory away, because the inode of a deleted one would be used again.
    fn remove(&mut self, directory: &str) {
        self.emit(directory, Event::Removed);
        let grave = self.folder.path().join(format!("{}-{}", self.steps_taken, directory.len()));
        fs::rename(self.path(directory), grave).unwrap();
    }

    fn send_pod_objects(&self) {
        let mut objects = BTreeMap::new();
        for (id, container) in &self.running {
            let PodInfo { uid, namespace, name, .. } = container.pod.clone();
            let object = objects.entry((namespace, name)).or_insert_with(|| PodObject {
                object_uid: uid.to_string(),
                uid,
                labels: BTreeMap::new(),
                annotations: Annotations::default(),
                spec: PodSpec::default(),
                ready: Vec::new(),
                init_containers: Vec::new(),
                is_resizing: false,
            });
            object.spec.containers.push(container.declared(id));
        }
        cluster::set_pod_objects(&self.engine, objects);
    }

    /// Does up to `jobs` jobs, and returns whether the workers have come to rest.
    pub fn work(&mut self, jobs: usize, intruder: Option<(usize, &Step)>) -> bool {
        let engine = self.engine.clone();
        let mut runner = Interleaver { node: self, intruder };
        let run = || (0..jobs).any(|_| worker::run_one_job(&engine, &mut runner) == Round::Idle);
        match panic::catch_unwind(AssertUnwindSafe(run)) {
            Ok(is_idle) => is_idle,
            Err(cause) if cause.is::<Crashed>() => false,
            Err(cause) => panic::resume_unwind(cause),
        }
    }

    pub fn take(&mut self, step: &Step) {
        self.steps_taken += 1;
        *self.time.lock().unwrap() += Duration::from_millis(1);
        match *step {
            Step::Start { pod, size, lies } => self.start(pod, size, lies),
            Step::Resize { container, size } => {
                let Some((id, mut container)) = self.pick(container) else { return };
                container.size = size;
                self.call(&id, &container, &[Stage::Updating, Stage::Updated]);
                self.write_as_runtime(&id, container);
            }
            Step::Exit(container) => {
                let Some((id, container)) = self.pick(container) else { return };
                self.exit(&id, &container);
            }
            Step::Overwrite(container, file) => {
                let Some((_, container)) = self.pick(container) else { return };
                let file = file % FILES.len();
                self.write(&container.directory, FILES[file].0, ["7000 100000", "4096", "7"][file]);
            }
            Step::Hook(call, fate) => {
                let Some(event) = deliver(&mut self.hooks, call, fate) else { return };
                hooks::handle(&self.engine, self.via, event).unwrap();
                self.commit();
            }
            Step::Event(event, fate) => {
                let mut ring = self.kernel.ring();
                ring.lost += u64::from(fate == Fate::Lost && !self.events.is_empty());
                // A ring only overflows when it holds other events.
                let other = Event::Removed(CgroupId { hierarchy: 9, inode: 9 });
                ring.ready.push(deliver(&mut self.events, event, fate).unwrap_or(other));
            }
            Step::PodObjects => self.send_pod_objects(),
            Step::Cri => self.list_containers(Via::Cri { asked_at: self.engine.clock().now() }),
            Step::Work(jobs, ref intruder) => {
                self.work(jobs, intruder.as_ref().map(|(pause, step)| (*pause, &**step)));
            }
            Step::Store => {
                drop(flush::flush_events(&self.engine));
                self.commit();
            }
            Step::Wait(seconds) => *self.time.lock().unwrap() += Duration::from_secs(seconds),
            Step::Crash => self.restart(POLICY, true),
            Step::PauseNode => self.engine.update(|state, _| {
                state.context.set_asked_pause(Some(Pause::Until(Time::MAX)));
            }),
            Step::PausePod(index) => {
                let Some((_, Running { pod, .. })) = self.pick(index) else { return };
                self.engine.update(|state, now| {
                    state
                        .ledger
                        .edit_pod(&pod.uid)
                        .map(|pod| pod.pauses.insert(Level::Pod, Time::MAX));
                    state.resolver(now).resolve_pod(&pod.uid, "a pause");
                });
            }
            Step::Resume => self.engine.update(|state, now| {
                state.context.set_asked_pause(None);
                for uid in state.ledger.pods().map(|pod| pod.uid.clone()).collect::<Vec<_>>() {
                    state.ledger.edit_pod(&uid).unwrap().pauses.clear();
                }
                state.resolver(now).resolve_all("a pause ended");
            }),
            Step::Resolve => self.engine.update(|state, now| state.resolver(now).resolve_all("")),
            Step::Policy(version) => {
                let (old, new) = [
                    ("", ""),
                    ("50%", "25%"),
                    ("selector: {}", "mode: Audit, selector: {}"),
                    ("selector: {}", "selector: {matchLabels: {app: none}}"),
                ][version % 4];
                let policy = POLICY.replace(old, new);
                policies::load_files(&self.engine, vec![Loaded::parse("p", policy.as_bytes())]);
            }
        }
    }

    /// Delivers everything that is under way, and lets five minutes pass without a resync. CRI and
    /// the Pod objects tell the agent what no hook did.
    pub fn calm_down(&mut self) {
        while self.hooks.len() + self.events.len() > 0 {
            self.take(&Step::Hook(0, Fate::Once));
            self.take(&Step::Event(0, Fate::Once));
        }
        for _ in 0..15 {
            self.take(&Step::PodObjects);
            assert!(self.work(1000, None), "the loop never comes to rest");
            self.take(&Step::Wait(20));
            self.take(&Step::Cri);
        }
        self.work(1000, None);
    }
}

fn deliver<T: Clone>(under_way: &mut Vec<T>, index: usize, fate: Fate) -> Option<T> {
    let index = index.checked_rem(under_way.len())?;
    let one = if fate == Fate::Twice { under_way[index].clone() } else { under_way.remove(index) };
    (fate != Fate::Lost).then_some(one)
}
