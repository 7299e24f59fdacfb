//! What the kernel offers.

use std::path::Path;

use cgwarden_model::{
    fleet::ObserverReport,
    setting::{Controller, File, Quantity, Reading, v1},
};
use procfs::{Current, KernelVersion, Meminfo};

use super::{Finding, observers};
use crate::{
    cgroup::{self, Tree},
    cli::host::Host,
    observer::KERNEL_BTF,
};

pub fn examine(
    tree: Result<Tree, cgroup::Error>,
    host: &Host,
    in_use: Option<Vec<ObserverReport>>,
) -> Vec<Finding> {
    let mut findings = vec![version()];
    findings.push(if Path::new(KERNEL_BTF).exists() {
        Finding::ok("btf", KERNEL_BTF)
    } else {
        Finding::warn(
            "btf",
            format!("there is no {KERNEL_BTF}"),
            "Use a kernel built with CONFIG_DEBUG_INFO_BTF.",
        )
    });
    match tree {
        Ok(tree) => {
            findings.extend(observers::examine(&tree, in_use));
            findings.extend(cgroups(&tree, host));
        }
        Err(error) => {
            let detail = format!("{:#}", anyhow::Error::from(error));
            findings.push(Finding::fail(
                "cgroup",
                detail,
                "Mount the host's /sys/fs/cgroup, and name it with --cgroup-root.",
            ));
        }
    }
    findings
}

fn version() -> Finding {
    const UPGRADE: &str = "Use Linux 5.15 or later for every feature, and 5.10 at the least.";
    let Ok(found) = KernelVersion::current() else {
        return Finding::warn("kernel", "its version cannot be read", "Mount /proc.");
    };
    let name = format!("Linux {}.{}", found.major, found.minor);
    match (found.major, found.minor) {
        version if version < (5, 10) => {
            Finding::fail("kernel", format!("{name} is too old"), UPGRADE)
        }
        version if version < (5, 15) => {
            Finding::warn("kernel", format!("{name} may lack CPU burst and cpu.idle"), UPGRADE)
        }
        _ => Finding::ok("kernel", name),
    }
}

fn cgroups(tree: &Tree, host: &Host) -> [Finding; 5] {
    let version = match tree.version() {
        "v2" => Finding::ok("cgroup", "v2"),
        other => Finding::warn(
            "cgroup",
            format!("{other}, which has no memory.high, memory.low or memory.min"),
            "Boot with systemd.unified_cgroup_hierarchy=1.",
        ),
    };
    let pods = tree.find_kubepods();
    let driver = match &pods {
        Some(pods) if pods.contains(".slice") => {
            Finding::ok("driver", format!("systemd, with pods in /{pods}"))
        }
        Some(pods) => Finding::ok("driver", format!("cgroupfs, with pods in /{pods}")),
        None => Finding::warn(
            "driver",
            "there is no kubepods cgroup",
            "Start kubelet, or name the host's cgroup tree with --cgroup-root.",
        ),
    };

    let lacking = tree.lacking_controllers(pods.as_deref().unwrap_or_default());
    let names = |wanted: bool| {
        let usual = Controller::ALL
            .into_iter()
            .filter(|controller| !matches!(controller, Controller::Rdma | Controller::Misc));
        usual
            .filter(|controller| lacking.contains(controller) != wanted)
            .map(Controller::name)
            .collect::<Vec<_>>()
            .join(", ")
    };
    let enable = "Take any cgroup_disable= off the kernel's command line, and add the controller to cgroup.subtree_control from the root down.";
    let controllers = match names(false) {
        missing if missing.is_empty() => Finding::ok("controllers", names(true)),
        missing if lacking.contains(&Controller::Memory) || lacking.contains(&Controller::Cpu) => {
            Finding::fail("controllers", format!("pods lack {missing}"), enable)
        }
        missing => Finding::warn("controllers", format!("pods lack {missing}"), enable),
    };

    let memory = Meminfo::current().ok();
    let files = v1::files(File::SwapMax, &cgroup::read_node(tree, [].iter(), &host.host_root));
    let is_counted = pods.as_ref().is_none_or(|pods| {
        files.iter().all(|file| tree.read(pods, &(*file).into()) != Reading::NoFile)
    });
    let swap = match memory.as_ref().map_or(0, |memory| memory.swap_total) {
        0 => Finding::warn(
            "swap",
            "none, so memory.swap has no effect",
            "If you want it, run swapon, and set failSwapOn: false for kubelet.",
        ),
        _ if !is_counted => {
            Finding::warn("swap", "it is not counted by cgroup", "Boot with swapaccount=1.")
        }
        total => Finding::ok("swap", Quantity::show_bytes(total)),
    };
    let huge = match memory.and_then(|memory| memory.hugetlb).unwrap_or(0) {
        0 => Finding::warn(
            "hugepages",
            "none are reserved",
            "If you want them, set vm.nr_hugepages and restart kubelet.",
        ),
        total => Finding::ok("hugepages", Quantity::show_bytes(total)),
    };
    [version, driver, controllers, swap, huge]
}
