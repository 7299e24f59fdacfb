//! Creates, reads and writes cgroup directories, as kubelet and the runtimes do.

use std::{
    fmt::Display,
    fs, io,
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use super::{until_eq, wait_for};

const ROOT: &str = "/sys/fs/cgroup";

/// Returns whether the guest has only cgroup v2. A hybrid guest counts as v1.
///
/// cgroups-rs decides this from the filesystem's type, independently of the agent.
pub fn is_v2() -> bool {
    cgroups_rs::fs::hierarchies::is_cgroup2_unified_mode()
}

/// The names, on this guest's cgroup version, of the files that both versions have.
pub struct Files {
    pub weight: &'static str,
    pub quota: &'static str,
    pub burst: &'static str,
    pub memory: &'static str,
    pub swap: &'static str,
    pub huge: &'static str,
    pub huge_reserved: &'static str,
    /// The value that means "no limit".
    pub max: &'static str,
}

pub fn files() -> Files {
    let pick = |v2, v1| if is_v2() { v2 } else { v1 };
    Files {
        weight: pick("cpu.weight", "cpu.shares"),
        quota: pick("cpu.max", "cpu.cfs_quota_us"),
        burst: pick("cpu.max.burst", "cpu.cfs_burst_us"),
        memory: pick("memory.max", "memory.limit_in_bytes"),
        swap: pick("memory.swap.max", "memory.memsw.limit_in_bytes"),
        huge: pick("hugetlb.2MB.max", "hugetlb.2MB.limit_in_bytes"),
        huge_reserved: pick("hugetlb.2MB.rsvd.max", "hugetlb.2MB.rsvd.limit_in_bytes"),
        max: pick("max", "-1"),
    }
}

/// A cgroup's path below the root, with a leading `/`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cgroup(pub String);

impl Cgroup {
    /// Creates the cgroup and its ancestors in every hierarchy, with every controller enabled.
    pub fn make(path: &str) -> Self {
        // Another scenario must not use a shared ancestor before it is set up.
        static MAKING: Mutex<()> = Mutex::new(());
        let _alone = MAKING.lock();
        for mut directory in hierarchies() {
            for name in path.split('/').filter(|name| !name.is_empty()) {
                let parent = directory.clone();
                directory.push(name);
                if directory.exists() {
                    continue;
                }
                if is_v2() && fs::read(parent.join("cgroup.subtree_control")).unwrap().len() < 2 {
                    fs::write(
                        parent.join("cgroup.subtree_control"),
                        "+cpu +cpuset +memory +hugetlb +io +pids",
                    )
                    .unwrap();
                }
                fs::create_dir(&directory).unwrap();
                for file in ["cpuset.cpus", "cpuset.mems"]
                    .into_iter()
                    .filter(|_| directory.starts_with("/sys/fs/cgroup/cpuset"))
                {
                    if fs::read(directory.join(file)).unwrap() == b"\n" {
                        fs::write(directory.join(file), fs::read(parent.join(file)).unwrap())
                            .unwrap();
                    }
                }
            }
        }
        Self(path.to_owned())
    }

    pub fn child(&self, name: &str) -> Self {
        Self(format!("{}/{name}", self.0))
    }

    pub fn parent(&self) -> Self {
        Self(self.0.rsplit_once('/').unwrap().0.to_owned())
    }

    /// Returns whether the cgroup exists in any hierarchy.
    pub fn exists(&self) -> bool {
        self.directories().any(|directory| directory.exists())
    }

    /// Removes the cgroup. It retries, because a cgroup stays busy briefly after its processes are reaped.
    pub fn remove(&self) {
        for directory in self.directories() {
            wait_for("an empty cgroup", || {
                fs::remove_dir(&directory)
                    .or_else(|e| if e.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(e) })
            });
        }
    }

    pub fn add_process(&self, pid: u32) {
        for directory in self.directories() {
            fs::write(directory.join("cgroup.procs"), pid.to_string()).unwrap();
        }
    }

    fn directories(&self) -> impl Iterator<Item = PathBuf> {
        hierarchies().into_iter().map(|root| root.join(self.0.trim_start_matches('/')))
    }

    pub fn path(&self, file: &str) -> PathBuf {
        let hierarchy = if is_v2() { "" } else { file.split('.').next().unwrap() };
        format!("{ROOT}/{hierarchy}{}/{file}", self.0).into()
    }

    /// Reads a file in a form that is the same on both versions: "no limit" becomes `max`, and
    /// `cpu.max` loses its period if that is the default.
    #[track_caller]
    pub fn read(&self, file: &str) -> String {
        let text = fs::read_to_string(self.path(file))
            .unwrap_or_else(|error| panic!("{}/{file}: {error}", self.0));
        let text =
            if file == "cpu.max" { text.trim().trim_end_matches(" 100000") } else { text.trim() };
        if text == "-1" || text.parse().is_ok_and(|number: u64| number >= 1 << 62) {
            "max".into()
        } else {
            text.into()
        }
    }

    /// Reads one entry of a file of `name number` lines.
    pub fn stat(&self, file: &str, name: &str) -> i64 {
        self.read(file)
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
            .unwrap()
    }

    /// Writes a file as the runtime would. A refusal would fail a real pod, so it fails the scenario.
    #[track_caller]
    pub fn write(&self, file: &str, value: impl Display) {
        if let Err(error) = self.try_write(file, &value) {
            panic!("the kernel refused {value} for {}/{file}: {error}", self.0);
        }
    }

    pub fn try_write(&self, file: &str, value: impl Display) -> io::Result<()> {
        fs::write(self.path(file), format!("{value}\n"))
    }

    /// Writes from a process called `tuner`, and returns its pid.
    pub fn overwrite(&self, file: &str, value: impl Display) -> u32 {
        let mut tuner =
            Command::new("/bin/tuner").arg(value.to_string()).arg(self.path(file)).spawn().unwrap();
        assert!(tuner.wait().unwrap().success());
        tuner.id()
    }

    /// Waits until a file reads as `expected`.
    #[track_caller]
    pub fn expect(&self, file: &str, expected: impl Display) {
        until_eq(file, &expected.to_string(), || self.read(file));
    }
}

/// Removes every cgroup that holds no process, and returns how many directories that were.
pub fn remove_empty_cgroups() -> usize {
    fn remove_below(directory: &Path) -> usize {
        let entries = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
        let children: Vec<_> = entries.filter(|path| path.is_dir()).collect();
        let remove =
            |child: &PathBuf| remove_below(child) + usize::from(fs::remove_dir(child).is_ok());
        children.iter().map(remove).sum()
    }
    hierarchies().iter().map(|root| remove_below(root)).sum()
}

/// Returns the root of each hierarchy, in the order in which cgroups are created. As with runc, the
/// memory hierarchy is neither the first nor the last.
fn hierarchies() -> Vec<PathBuf> {
    let v1 = ["cpuset", "cpu", "memory", "hugetlb", "blkio", "pids", "freezer", "unified"]
        .map(|name| Path::new(ROOT).join(name));
    if is_v2() { vec![ROOT.into()] } else { v1.into_iter().filter(|root| root.exists()).collect() }
}
