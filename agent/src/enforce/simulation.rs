//! The real ledger, loop and store on one thread, with a clock that the test moves and a folder for
//! the tree. Hooks and kernel events come late, twice or never, and the agent crashes between any two steps.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashSet},
    fs,
    os::{fd::BorrowedFd, unix::fs::MetadataExt},
    path::Path,
};

use cgwarden_common::CgroupId;
use cgwarden_model::{
    identity::{ContainerId, PodPath},
    policy::Annotations,
    setting::Resources,
};
use proptest::{prelude::*, test_runner::RngSeed};

use super::{worker::Worker, *};
use crate::{
    ledger::{ContainerFact, Fact, PodFact, Stage, Via},
    observer,
};

thread_local! {
    pub static CLOCK: Cell<Option<Time>> = const { Cell::new(None) };
}

const POLICY: &str = "{apiVersion: cgwarden.io/v1alpha1, kind: CgroupPolicy, metadata: {name: p},
    spec: {selector: {}, container: {memory: {max: 50%}, unified: {pids.max: 64}}, pod: {unified: {pids.max: 99}}}}";
const FILES: [(&str, &str); 3] =
    [("cpu.max", "max 100000"), ("memory.max", "max"), ("pids.max", "max")];
/// No hook is about these, but some name them as their pod's cgroup.
const BYSTANDERS: [&str; 5] =
    ["", "kubepods", "system.slice", "kubepods/podstranger", "kubepods/podstranger/c0"];

/// A number picks among whatever there is at the time.
#[derive(Clone, Debug)]
enum Step {
    Start { pod: usize, lies: Option<usize> },
    Resize(usize),
    Exit(usize),
    Overwrite(usize, usize),
    Hook(usize, Fate),
    Event(usize, Fate),
    Work(usize),
    Scribe,
    Wait(u64),
    Crash,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Once,
    Twice,
    Lost,
}

#[derive(Default)]
struct Ring {
    watched: HashSet<CgroupId>,
    ready: Vec<observer::Event>,
    lost: u64,
}

#[derive(Clone, Default)]
struct Kernel(Arc<Mutex<Ring>>);

impl Observer for Kernel {
    fn backend(&self) -> &'static str {
        "simulated"
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn watch(&mut self, id: CgroupId, _: &Path) -> io::Result<()> {
        self.0.lock().unwrap().watched.insert(id);
        Ok(())
    }

    fn unwatch(&mut self, id: CgroupId) {
        self.0.lock().unwrap().watched.remove(&id);
    }

    fn poll(&mut self, events: &mut Vec<observer::Event>) -> bool {
        events.append(&mut self.0.lock().unwrap().ready);
        false
    }

    fn lost(&mut self) -> u64 {
        self.0.lock().unwrap().lost
    }
}

/// A container as the runtime has it. Its size is odd, so that half of one is never another.
#[derive(Clone)]
struct Running {
    pod: PodFact,
    directory: String,
    size: i64,
}

struct Node {
    folder: tempfile::TempDir,
    engine: Engine,
    kernel: Kernel,
    running: BTreeMap<String, Running>,
    hooks: Vec<Fact>,
    events: Vec<observer::Event>,
    count: i64,
}

fn boot(folder: &Path, policy: &str, has_cri: bool) -> (Engine, Kernel) {
    let (kernel, (store, restored, problem)) =
        (Kernel::default(), Store::open(folder, "boot").unwrap());
    assert_eq!(problem, None);
    let config = Config {
        audit: false,
        reports_runtime: false,
        resync: Duration::from_hours(1000),
        gc_grace: Duration::from_secs(10),
        linger: Duration::from_mins(1),
        max_containers: 1000,
        host_root: folder.into(),
        own_pod: None,
        nri_direct_only: false,
        has_kubernetes: false,
        koordinator: Conventions::Ignored,
        pause: None,
        systemd_socket: None,
        rollout_settle: Duration::ZERO,
        system_catalog: "".into(),
    };
    let tree = Tree::open(Some(&folder.join("tree"))).unwrap();
    let engine = Engine::new(config, tree, Box::new(kernel.clone()), store, restored).unwrap();
    load(&engine, policy);
    engine.set_has_cri(has_cri);
    engine.prime();
    (engine, kernel)
}

fn load(engine: &Engine, policy: &str) {
    engine.load_policy_files(vec![cgwarden_model::policy::Loaded::parse("p", policy.as_bytes())]);
}

fn make(directory: &Path) {
    fs::create_dir_all(directory).unwrap();
    for (file, value) in
        FILES.into_iter().chain([("cgroup.events", "populated 1"), ("cgroup.controllers", "")])
    {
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

    fn fact(&self, stage: Stage, id: &str) -> Fact {
        let (pod, resources) = (Some(self.pod.clone()), Some(self.resources()));
        Fact::Container(
            stage,
            ContainerFact {
                id: ContainerId::new(id).unwrap(),
                pod,
                name: id.into(),
                attempt: 0,
                resources,
                created: None,
            },
        )
    }
}

impl Node {
    fn new() -> Self {
        CLOCK.set(Some(Duration::from_secs(1)));
        let folder = tempfile::tempdir().unwrap();
        for directory in BYSTANDERS {
            make(&folder.path().join("tree").join(directory));
        }
        let (engine, kernel) = boot(folder.path(), POLICY, true);
        Self {
            folder,
            engine,
            kernel,
            running: BTreeMap::new(),
            hooks: Vec::new(),
            events: Vec::new(),
            count: 0,
        }
    }

    fn path(&self, directory: &str) -> PathBuf {
        self.folder.path().join("tree").join(directory)
    }

    fn read(&self, directory: &str) -> [String; 3] {
        FILES.map(|(file, _)| {
            fs::read_to_string(self.path(directory).join(file)).unwrap().trim().into()
        })
    }

    fn emit(&mut self, directory: &str, event: impl FnOnce(CgroupId) -> observer::Event) {
        let id =
            CgroupId { hierarchy: 0, inode: fs::metadata(self.path(directory)).unwrap().ino() };
        self.events.extend(self.kernel.0.lock().unwrap().watched.contains(&id).then(|| event(id)));
    }

    fn write(&mut self, directory: &str, file: &str, value: &str) {
        fs::write(self.path(directory).join(file), value).unwrap();
        self.emit(directory, |cgroup| observer::Event::Written {
            cgroup,
            file: file.into(),
            time: None,
            writer: None,
        });
    }

    /// The runtime writes what kubelet asked for, as if each reply had come too late.
    fn write_as_runtime(&mut self, id: &str, container: Running) {
        let Resources { cpu_quota, memory, .. } = container.resources();
        self.write(&container.directory, "cpu.max", &format!("{cpu_quota} 100000"));
        self.write(&container.directory, "memory.max", &memory.to_string());
        self.running.insert(id.into(), container);
    }

    fn pick(&self, number: usize) -> Option<(String, Running)> {
        self.running
            .iter()
            .nth(number.checked_rem(self.running.len())?)
            .map(|(id, container)| (id.clone(), container.clone()))
    }

    fn start(&mut self, pod: usize, lies: Option<usize>) {
        let (id, uid, parent) = (
            format!("c{}", self.count),
            PodUid::new(&format!("u{pod}")).unwrap(),
            format!("kubepods/podu{pod}"),
        );
        if !self.path(&parent).exists() {
            make(&self.path(&parent));
        }
        let path = PodPath::new(lies.map_or(&parent, |index| BYSTANDERS[index]), &uid).ok();
        let (namespace, name) = ("shop".into(), uid.to_string());
        let pod = PodFact {
            uid,
            namespace,
            name,
            labels: BTreeMap::new(),
            annotations: Annotations::default(),
            path,
            runtime_handler: None,
        };
        let container = Running {
            pod: pod.clone(),
            directory: format!("{parent}/{id}"),
            size: self.count * 2 + 1,
        };
        self.hooks.push(Fact::Creating {
            pod,
            name: id.clone(),
            attempt: 0,
            id: None,
            resources: Some(container.resources()),
        });
        self.hooks
            .extend([Stage::Starting, Stage::Started].map(|stage| container.fact(stage, &id)));
        make(&self.path(&container.directory));
        self.emit(&parent, |parent| observer::Event::Created { parent, name: id.clone() });
        self.write_as_runtime(&id, container);
    }

    /// Directories are moved away, since a deleted one's inode would be used again.
    fn remove(&mut self, directory: &str) {
        self.emit(directory, observer::Event::Removed);
        fs::rename(
            self.path(directory),
            self.folder.path().join(format!("{}-{}", self.count, directory.len())),
        )
        .unwrap();
    }

    fn take(&mut self, step: &Step) -> Option<()> {
        self.count += 1;
        CLOCK.set(Some(now() + Duration::from_millis(1)));
        match *step {
            Step::Start { pod, lies } => self.start(pod, lies),
            Step::Resize(number) => {
                let (id, container) = self.pick(number)?;
                let container = Running { size: self.count * 2 + 1, ..container };
                self.hooks.push(container.fact(Stage::Updating, &id));
                self.write_as_runtime(&id, container);
            }
            Step::Exit(number) => {
                let (id, container) = self.pick(number)?;
                self.running.remove(&id);
                self.hooks.push(container.fact(Stage::Stopped, &id));
                self.remove(&container.directory);
                if self.running.values().all(|other| other.pod.uid != container.pod.uid) {
                    self.hooks.push(Fact::PodStopped(container.pod.uid));
                    self.remove(container.directory.rsplit_once('/')?.0);
                }
            }
            Step::Overwrite(number, file) => self.write(
                &self.pick(number)?.1.directory,
                FILES[file].0,
                ["7000 100000", "4096", "7"][file],
            ),
            Step::Hook(number, fate) => {
                let fact = deliver(&mut self.hooks, number, fate)?;
                self.engine.tell(Via::Proxy, fact).unwrap();
            }
            Step::Event(number, fate) => {
                let mut ring = self.kernel.0.lock().unwrap();
                ring.lost += u64::from(fate == Fate::Lost && !self.events.is_empty());
                // A ring only overflows when it holds other events.
                let other = observer::Event::Removed(CgroupId { hierarchy: 9, inode: 9 });
                ring.ready.push(deliver(&mut self.events, number, fate).unwrap_or(other));
            }
            Step::Work(jobs) => {
                let mut worker = Worker::new(Arc::clone(&self.engine.0));
                (0..jobs).find(|_| !worker.step())?;
            }
            Step::Scribe => self.engine.0.tell_events(),
            Step::Wait(seconds) => CLOCK.set(Some(now() + Duration::from_secs(seconds))),
            Step::Crash => {
                (self.engine, self.kernel) = boot(self.folder.path(), POLICY, true);
                self.events.clear();
            }
        }
        Some(())
    }

    /// What is under way arrives, CRI tells of what no hook did, and five minutes pass with no resync.
    fn calm_down(&mut self) {
        while self.hooks.len() + self.events.len() > 0 {
            self.take(&Step::Hook(0, Fate::Once));
            self.take(&Step::Event(0, Fate::Once));
        }
        for _ in 0..15 {
            assert!(self.take(&Step::Work(1000)).is_some(), "the loop never comes to rest");
            self.take(&Step::Wait(20));
            let listed =
                self.running.iter().map(|(id, container)| container.fact(Stage::Found, id));
            self.engine.tell_all(Via::Cri { asked: now() }, listed);
        }
        self.take(&Step::Work(1000));
    }
}

fn deliver<T: Clone>(under_way: &mut Vec<T>, number: usize, fate: Fate) -> Option<T> {
    let index = number.checked_rem(under_way.len())?;
    let one = if fate == Fate::Twice { under_way[index].clone() } else { under_way.remove(index) };
    (fate != Fate::Lost).then_some(one)
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let (number, fate) = (
        || 0..8_usize,
        || prop_oneof![4 => Just(Fate::Once), 1 => Just(Fate::Twice), 1 => Just(Fate::Lost)],
    );
    let step = prop_oneof![
        3 => (0..3_usize, prop::option::weighted(0.2, 0..BYSTANDERS.len())).prop_map(|(pod, lies)| Step::Start { pod, lies }),
        2 => number().prop_map(Step::Resize),
        2 => number().prop_map(Step::Exit),
        3 => (number(), 0..FILES.len()).prop_map(|(number, file)| Step::Overwrite(number, file)),
        12 => (number(), fate()).prop_map(|(number, fate)| Step::Hook(number, fate)),
        8 => (number(), fate()).prop_map(|(number, fate)| Step::Event(number, fate)),
        8 => (1..6_usize).prop_map(Step::Work),
        2 => Just(Step::Scribe),
        2 => prop::sample::select(&[1, 3, 31, 130][..]).prop_map(Step::Wait),
        1 => Just(Step::Crash),
    ];
    prop::collection::vec(step, 0..150)
}

#[test]
fn a_write_just_before_a_crash_is_neither_a_resize_nor_drift() {
    let shares = |percent: &str| POLICY.replace("50%", percent);
    for (unstored, last, mebibytes) in [
        (&["25%"][..], POLICY.replace("memory: {max: 50%}, ", ""), 192),
        (&["25%"], POLICY.into(), 96),
        (&["25%", "75%"], POLICY.replace("memory: {max: 50%}, ", ""), 192),
    ] {
        let mut node = Node::new();
        node.take(&Step::Start { pod: 0, lies: None });
        node.calm_down();
        for percent in unstored {
            load(&node.engine, &shares(percent));
            node.take(&Step::Work(1000));
            (node.engine, node.kernel) = boot(node.folder.path(), &shares(percent), false);
        }
        (node.engine, node.kernel) = boot(node.folder.path(), &last, false);
        node.take(&Step::Work(1000));
        assert_eq!(node.read("kubepods/podu0/c1")[1], (mebibytes << 20).to_string());
        let events = node.engine.0.lock().outbox.clone();
        assert!(
            !events
                .iter()
                .any(|event| matches!(event.detail, cgwarden_model::event::Detail::Drift { .. })),
            "{events:?}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_loop_converges_and_writes_only_inside_its_pods(steps in steps()) {
        let mut node = Node::new();
        for step in &steps {
            node.take(step);
        }
        node.calm_down();
        for Running { directory, size, .. } in node.running.values() {
            prop_assert_eq!(node.read(directory), [format!("{} 100000", size * 1000), (size << 25).to_string(), "64".into()]);
            prop_assert_eq!(node.read(directory.rsplit_once('/').unwrap().0), ["max 100000", "max", "99"]);
        }
        for directory in BYSTANDERS {
            prop_assert_eq!(node.read(directory), FILES.map(|(_, value)| value));
        }
        let tracked: BTreeMap<_, _> = node.engine.containers().into_iter().map(|container| (container.id, container.state)).collect();
        prop_assert_eq!(tracked, node.running.keys().map(|id| (id.clone(), "enforced".to_owned())).collect::<BTreeMap<_, _>>());
        let pods: HashSet<_> = node.running.values().map(|container| &container.pod.uid).collect();
        let watched = node.kernel.0.lock().unwrap().watched.len();
        prop_assert_eq!((node.engine.0.lock().ledger.pods().len(), watched), (pods.len(), pods.len() + node.running.len()));
    }
}
