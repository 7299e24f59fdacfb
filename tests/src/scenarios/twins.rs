//! Two equal pods start, work and resize, one of them under a seeded random policy.
//!
//! The policy's limits leave room for the workload, so its pod must do as well as its twin. Once
//! the policy is removed, the two must have the same files.

use std::{collections::BTreeMap, fs, ops::Range};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::harness::{
    Agent, Cgroup, Container, NriSocket, Pod, Resources, Runtime, files, is_v2, nri::Nri, until,
    until_eq, with_memory,
};

super::scenarios! {
    four_seeds_behind_the_proxy,
    four_seeds_under_nri,
    a_resize_to_the_last_reply_counts,
    a_resize_to_the_last_reply_counts_in_a_pod_that_was_raised,
    kubelets_swap_limit_stays_if_the_policy_had_the_same,
    a_first_125_seeds_behind_the_proxy needs Time,
    a_second_125_seeds_behind_the_proxy needs Time,
    a_first_125_seeds_under_nri needs Time,
    a_second_125_seeds_under_nri needs Time,
}

fn four_seeds_behind_the_proxy() {
    run(0..4, false);
}

fn four_seeds_under_nri() {
    run(4..8, true);
}

fn a_resize_to_the_last_reply_counts() {
    run_with(29..30, false, |_, _| {});
}

fn a_resize_to_the_last_reply_counts_in_a_pod_that_was_raised() {
    run_with(145..146, false, |spec, _| spec["withPod"] = json!(true));
}

fn kubelets_swap_limit_stays_if_the_policy_had_the_same() {
    run_with(277..278, true, |_, _| {});
}

fn a_first_125_seeds_behind_the_proxy() {
    run(8..133, false);
}

fn a_second_125_seeds_behind_the_proxy() {
    run(133..258, false);
}

fn a_first_125_seeds_under_nri() {
    run(258..383, true);
}

fn a_second_125_seeds_under_nri() {
    run(383..508, true);
}

/// Each field of a policy, with values that leave room for the workload. A name that has a dot is a
/// file under `unified`.
const FOR_CONTAINERS: [(&str, &[&str]); 25] = [
    ("cpu/weight", &["1", "200", "10000"]),
    ("cpu/limit", &["60%", "200%", "700m", "max"]),
    ("cpu/period", &["10ms", "250ms"]),
    ("cpu/burst", &["50%", "1000%", "30ms"]),
    ("cpu/idle", &["true", "false"]),
    ("cpuset/cpus", &["0", "1", "0-1", "63"]),
    ("cpuset/mems", &["0", "0-1"]),
    ("memory/min", &["8Mi", "100%", "1Gi", "max"]),
    ("memory/low", &["50%", "max"]),
    ("memory/high", &["70%", "100%", "20Mi"]),
    ("memory/max", &["75%", "200%", "28Mi", "max"]),
    ("memory/swap", &["0", "50%", "max"]),
    ("memory/oomGroup", &["true", "false"]),
    ("hugetlb/2MB", &["0", "4Mi"]),
    ("unified/pids.max", &["16", "512", "max"]),
    ("unified/cpu.uclamp.min", &["20"]),
    ("unified/cpu.uclamp.max", &["80"]),
    ("unified/cpuset.cpus.exclusive", &["1"]),
    ("unified/cpuset.cpus.partition", &["root", "member"]),
    ("unified/memory.swap.high", &["16Mi"]),
    ("unified/memory.zswap.max", &["0", "4Mi"]),
    ("unified/memory.zswap.writeback", &["0"]),
    ("unified/io.weight", &["50", "1000"]),
    ("unified/io.bfq.weight", &["50"]),
    ("unified/io.prio.class", &["idle"]),
];

const FOR_PODS: [(&str, &[&str]); 11] = [
    ("cpu/burst", &["20ms", "90ms", "1s"]),
    ("cpu/idle", &["true"]),
    ("cpuset/cpus", &["0", "0-1"]),
    ("memory/min", &["8Mi", "max"]),
    ("memory/low", &["16Mi", "max"]),
    ("memory/high", &["20Mi", "1Gi"]),
    ("memory/swap", &["0", "16Mi"]),
    ("memory/oomGroup", &["true"]),
    ("hugetlb/2MB", &["0", "4Mi"]),
    ("unified/pids.max", &["16", "512"]),
    ("unified/io.weight", &["50"]),
];

/// The fields of `spec` that reach beyond one cgroup, and the values that follow another setting.
/// They have a generator of their own, so that a seed's other draws do not depend on them.
const OPTIONS: [(&str, &[&str]); 6] = [
    ("/withPod", &["true"]),
    ("/onStall", &[r#""Lift""#, r#""Report""#]),
    (
        "/boost",
        &[
            r#"{"cpu": "400%"}"#,
            r#"{"cpu": "max", "timeout": "2s"}"#,
            r#"{"cpu": "900m", "until": "Timeout"}"#,
        ],
    ),
    ("/container/memory/high", &[r#""90% of max""#]),
    ("/container/cpu/burst", &[r#""100% of max""#]),
    ("/onForeignWrite", &[r#""Deny""#]),
];

fn add_options(spec: &mut Value, random: &mut Rng) {
    for (path, values) in OPTIONS {
        let one_in = if path.starts_with("/container") { 6 } else { 2 };
        if random.u8(..one_in) == 0 {
            let field = path.split('/').skip(1).fold(&mut *spec, |object, name| &mut object[name]);
            *field = serde_json::from_str(random.choice(values).unwrap()).unwrap();
        }
    }
}

fn random_section(fields: &[(&str, &[&str])], random: &mut Rng) -> Value {
    let mut section = json!({});
    for (path, values) in fields {
        if random.u8(..3) == 0 {
            let ((group, field), value) =
                (path.split_once('/').unwrap(), random.choice(*values).unwrap());
            section[group][field] = value.parse().map_or(json!(value), Value::Bool);
        }
    }
    if random.u8(..3) == 0 {
        section["io"] = json!([{"device": "/data", "rbps": "100Mi", "wiops": 5000}]);
    }
    section
}

fn random_policy(random: &mut Rng) -> Value {
    let immutable = ["pids.max", "memory.swap.max"].into_iter().filter(|_| random.u8(..8) == 0);
    let immutable: Vec<_> = immutable.collect();
    json!({
        "selector": {"matchLabels": {"app": "chosen"}},
        "container": random_section(&FOR_CONTAINERS, random),
        "pod": random_section(&FOR_PODS, random),
        "immutable": immutable,
    })
}

fn random_size(random: &mut Rng) -> Resources {
    Resources {
        cpu_shares: random.i64(2..2000),
        cpu_quota: random.i64(5..=15) * 10_000,
        ..with_memory(random.i64(24..=40))
    }
}

/// This is above every quota and burst of a policy, and has a period that none has.
const FOREIGN_QUOTA: &str = "7000000 70000";

struct Twin<'a> {
    pod: Pod<'a>,
    app: Container<'a>,
    size: Resources,
}

impl<'a> Twin<'a> {
    fn start(
        agent: &'a Agent,
        name: &str,
        size: &Resources,
        runtime: Runtime,
        nri: Option<&mut Nri>,
    ) -> Self {
        let pod = agent.limited_pod(name, size);
        let mut app = pod.container("app", size.clone(), runtime);
        if let Some(nri) = nri {
            nri.tell("RunPodSandbox", &app);
            nri.start(&mut app);
        } else {
            agent.pod_starts(pod.request.clone());
            app = app.started();
        }
        app.order("take 4").unwrap();
        Self { pod, app, size: size.clone() }
    }

    /// Starts processes, takes memory, and reads more than fits into the page cache.
    fn work(&mut self) {
        assert_eq!(
            [self.app.order("hog 4"), self.app.read_file(44)],
            [Some("ok".into()), Some("ok".into())]
        );
    }

    /// Overwrites the quota with bytes that a repair entry answers, and waits until that is undone.
    fn expect_repair(&self) {
        self.app.write("cpu.max", FOREIGN_QUOTA);
        until("the repair", || self.app.read("cpu.max") != FOREIGN_QUOTA);
    }

    /// Returns how often the container has drifted, counting folded events in full.
    fn drifts(&self, action: &str) -> u64 {
        let events = self.pod.agent.events("drift").into_iter();
        let own = events.filter(|event| event["id"] == self.app.id && event["action"] == action);
        own.map(|event| event["count"].as_u64().unwrap_or(1)).sum()
    }

    /// Checks that no repair entry outlives a pause of the pod or of the node.
    fn pause_and_overwrite(&self, pause: &str) {
        self.app.wait_for_window();
        self.expect_repair();
        self.pod.agent.done(pause);
        self.app.write("cpu.max", FOREIGN_QUOTA);
        until("the report", || self.drifts("reported") == 1);
        assert_eq!(self.app.read("cpu.max"), FOREIGN_QUOTA);
        self.pod.agent.done("resume");
        until("the repair", || self.app.read("cpu.max") != FOREIGN_QUOTA);
    }

    /// Kubelet raises the pod's limits before the container's, and lowers them afterwards.
    fn resize(&mut self, size: &Resources, nri: Option<&mut Nri>) {
        let mut both = self.size.clone();
        both.cpu_quota = both.cpu_quota.max(size.cpu_quota);
        both.memory_limit_in_bytes = both.memory_limit_in_bytes.max(size.memory_limit_in_bytes);
        self.resize_pod(&both);
        match nri {
            Some(nri) => drop(nri.update(&mut self.app, size)),
            None => self.app.update(size),
        }
        self.resize_pod(size);
        self.size = size.clone();
    }

    /// Kubelet's retry is a minute away, so this waits until the agent has made way, and tries once more.
    fn resize_pod(&self, size: &Resources) {
        if self.pod.try_resize(size).is_ok() {
            return;
        }
        until("the agent to make way", || {
            let is_off = |file: &&str| {
                !self.pod.cgroup.path(file).exists() || self.pod.cgroup.read(file) == "0"
            };
            let number = |file| self.app.read(file).parse::<i64>().unwrap_or(0);
            let fits = is_v2()
                || number(files().quota) * size.cpu_period
                    <= size.cpu_quota * number("cpu.cfs_period_us");
            ["cpu.idle", files().burst].iter().all(is_off) && fits
        });
        self.pod.try_resize(size).unwrap();
    }

    /// Returns every file that can be written, by level and name, apart from the `ignored` ones.
    fn files(&self, ignored: &[&str]) -> BTreeMap<String, String> {
        let levels = [
            ("pod", self.pod.cgroup.clone()),
            ("container", self.app.cgroup.clone()),
            ("inner", self.app.inner()),
        ];
        let mut all = BTreeMap::new();
        for (level, cgroup) in levels {
            let kept = settings(&cgroup)
                .into_iter()
                .filter(|(file, _)| level == "pod" || !ignored.contains(&file.as_str()));
            all.extend(kept.map(|(file, value)| (format!("{level} {file}"), value)));
        }
        all
    }

    fn end(mut self, nri: Option<&mut Nri>) {
        assert_eq!(self.app.order("ping").unwrap(), "ok");
        self.app.exit();
        if let Some(nri) = nri {
            nri.tell("RemoveContainer", &self.app);
        }
        fs::remove_file(format!("/data/{}", self.app.id)).unwrap();
        self.pod.cgroup.remove();
    }
}

/// Lists the files from the kernel's own directory, so that none which the agent knows can be missed.
fn settings(cgroup: &Cgroup) -> BTreeMap<String, String> {
    const COUNTERS: [&str; 8] =
        ["cgroup.", "tasks", "pressure", "peak", "usage", "failcnt", "reset_stats", "oom_control"];
    let mut all = BTreeMap::new();
    for controller in if is_v2() {
        &["cpu"][..]
    } else {
        &["cpu", "cpuset", "memory", "hugetlb", "blkio", "pids"]
    } {
        let directory = cgroup.path(controller).parent().unwrap().to_owned();
        for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
            let (name, metadata) =
                (entry.file_name().into_string().unwrap(), entry.metadata().unwrap());
            let is_setting = metadata.is_file()
                && !metadata.permissions().readonly()
                && !COUNTERS.iter().any(|word| name.contains(word));
            if is_setting && fs::read(entry.path()).is_ok() && name.contains('.') {
                // A cgroup with processes cannot go back to the empty cpuset, and gets the whole one.
                let is_set = is_v2() && ["cpuset.cpus", "cpuset.mems"].contains(&name.as_str());
                let value =
                    cgroup.read(&if is_set { format!("{name}.effective") } else { name.clone() });
                all.insert(name, value);
            }
        }
    }
    all
}

fn run(seeds: Range<u64>, uses_nri: bool) {
    run_with(seeds, uses_nri, add_options);
}

fn run_with(seeds: Range<u64>, uses_nri: bool, edit_policy: fn(&mut Value, &mut Rng)) {
    let agent = Agent::start("--tiers");
    // This policy selects no pod, and keeps the LSM program attached. Each attach or detach patches
    // the kernel's code, which can crash a guest of QEMU 7.2.
    let unused = "selector: {matchLabels: {app: none}}, container: {cpu: {weight: 50}}";
    agent.set_policy("unused", Some(&format!("{unused}, onForeignWrite: Deny")));
    let mut nri = uses_nri.then(|| NriSocket::open(&agent).connect("0.12.0", &[]));
    for seed in seeds {
        let mut random = Rng::with_seed(seed);
        let mut spec = random_policy(&mut random);
        edit_policy(&mut spec, &mut Rng::with_seed(!seed));
        let _context = Context(format!("seed {seed}: {spec}"));
        let text = spec.to_string();
        let apply = || agent.set_policy("p", Some(&text[1..text.len() - 1]));
        let (is_early, size) = (random.bool(), random_size(&mut random));
        let runtime = Runtime { nests: is_v2() && random.bool(), ..Runtime::default() };

        if is_early {
            apply();
        }
        let mut twins =
            ["chosen", "plain"].map(|name| Twin::start(&agent, name, &size, runtime, nri.as_mut()));
        if !is_early {
            apply();
        }
        twins.iter_mut().for_each(Twin::work);
        // A boost ends in a pause, and so changes the quota by itself.
        let is_overwritten = is_v2() && spec["boost"].is_null();
        if is_overwritten {
            twins[0]
                .pause_and_overwrite(["pause", "pause shop/chosen"][usize::from(seed % 2 == 0)]);
        }
        for size in [random_size(&mut random), random_size(&mut random)] {
            for twin in &mut twins {
                twin.resize(&size, nri.as_mut());
            }
        }
        twins.iter_mut().for_each(Twin::work);

        agent.set_policy("p", None);
        let immutable =
            spec["immutable"].as_array().unwrap().iter().map(|file| file.as_str().unwrap());
        let immutable: Vec<_> = immutable
            .map(|file| if file == "memory.swap.max" { files().swap } else { file })
            .collect();
        let expected = twins[1].files(&immutable);
        assert!(expected.len() > 30);
        until_eq("the differences from the twin", &Vec::<String>::new(), || {
            let differing = twins[0]
                .files(&immutable)
                .into_iter()
                .filter(|(file, value)| expected[file] != *value);
            differing
                .map(|(file, value)| format!("{file} is {value}, not {}", expected[&file]))
                .collect::<Vec<_>>()
        });
        // An entry that had outlived a window would have taken a resize for drift, and one that had
        // outlived its claim would undo this write.
        assert_eq!(twins[0].drifts("repaired"), u64::from(is_overwritten));
        // A value that has been put back is kept until the window ends. Behind the proxy an update's
        // window lasts 30 s, so only some seeds can wait for that.
        if is_v2() && !immutable.contains(&"pids.max") && (uses_nri || seed % 25 == 10) {
            twins[0].app.wait_for_window();
            twins[0].app.write("pids.max", 777);
            twins[0].expect_repair();
            assert_eq!(twins[0].app.read("pids.max"), "777");
        }
        let tier = twins[0].pod.cgroup.parent();
        for file in ["memory.min", "memory.low"].into_iter().filter(|_| is_v2()) {
            tier.expect(file, 0);
            tier.parent().expect(file, 0);
        }
        for twin in twins {
            twin.end(nri.as_mut());
        }
    }
    agent.expect_nothing_tracked();
    assert_eq!(agent.events("oom"), [] as [Value; 0]);
}

/// Prints its text if the scenario fails.
struct Context(String);

impl Drop for Context {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.0);
        }
    }
}
