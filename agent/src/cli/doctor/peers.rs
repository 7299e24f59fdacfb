//! Checks the runtime, the API server, the agent itself, and other programs that write to cgroups.

use std::{collections::BTreeMap, os::unix::net::UnixStream, path::PathBuf, time::Duration};

use cgwarden_client::events::EventFilter;
use tokio::time::timeout;

use super::Finding;
use crate::{
    cli::{client::AdminSocket, host::Host},
    source::{cri, kubernetes, registration, socket},
};

pub const PATIENCE: Duration = Duration::from_secs(20);
/// Other node agents that write to pods' cgroups. The kernel cuts a process name to 15 bytes.
const RIVALS: [&str; 6] =
    ["koordlet", "katalyst-agent", "crane-agent", "nri-resource-po", "cri-resmgr", "cgrulesengd"];
const RIVAL_ADVICE: &str = "Turn off its cgroup features, or keep policies off the files that it sets. If it is an NRI plugin that sets the same fields, use --nri-direct-only.";

pub async fn examine(host: &Host, admin: &AdminSocket, is_node: bool) -> Vec<Finding> {
    let writers = timeout(PATIENCE, recent_writers(admin)).await.ok().flatten();
    let agent = match writers {
        Some(_) => Finding::ok("agent", "running"),
        None => Finding::warn(
            "agent",
            format!("none answers at {}", admin.admin_socket.display()),
            "Install the chart or start `cgwarden run`, and ask as root.",
        ),
    };
    let bus = systemd(&host.dbus_sockets(is_node));
    let first = [nri(host, is_node), runtime(host, is_node).await].into_iter().chain(bus);
    first
        .chain([api(host, is_node).await, agent, rivals(host, &writers.unwrap_or_default())])
        .collect()
}

/// Returns `None` on a node without systemd.
fn systemd(paths: &[PathBuf]) -> Option<Finding> {
    let mut failures = Vec::new();
    for path in paths {
        match UnixStream::connect(path) {
            Ok(_) => return Some(Finding::ok("dbus", path.display().to_string())),
            Err(error) => failures.push(format!("{}: {error}", path.display())),
        }
    }
    let advice = "Start dbus. Until then systemd can put old values back for a moment.";
    (!paths.is_empty()).then(|| Finding::warn("dbus", failures.join("; "), advice))
}

/// Checks that the NRI socket accepts a connection. It does not register as a plugin, because the
/// runtime would then ask this process to adjust containers.
fn nri(host: &Host, is_node: bool) -> Finding {
    const ENABLE: &str = "Set disable = false under [plugins.\"io.containerd.nri.v1.nri\"] in containerd's config.toml, or enable_nri = true for CRI-O, and restart it.";
    let paths = host.nri_sockets(is_node);
    match socket::first_present(&paths).map(|path| (path.display(), UnixStream::connect(path))) {
        Some((path, Ok(_))) => Finding::ok("nri", path.to_string()),
        Some((path, Err(error))) => Finding::fail("nri", format!("{path}: {error}"), ENABLE),
        None if host.hook_registration_dir.is_dir() => {
            Finding::warn("nri", "no socket, so only the hook proxy tells of containers", ENABLE)
        }
        None => {
            let tried: Vec<_> =
                paths.iter().map(|path| format!(" at {}", path.display())).collect();
            let detail = format!("no socket{}, and no hook proxy", tried.join(" or"));
            Finding::fail(
                "nri",
                detail,
                &format!("{ENABLE} If its socket is elsewhere, name that with --nri-socket."),
            )
        }
    }
}

async fn runtime(host: &Host, is_node: bool) -> Finding {
    const NAME_IT: &str = "Start the runtime, or name its socket with --cri-socket. Without it, missed containers and resizes are not caught up.";
    let paths = host.cri_sockets(is_node);
    if paths.is_empty() {
        return Finding::warn("cri", "no socket", NAME_IT);
    }
    match cri::find_runtime(&paths).await {
        Ok(cri::Runtime { path, name, containers, .. }) => Finding::ok(
            "cri",
            format!("{}, with {containers} containers running in {name}", path.display()),
        ),
        Err(error) => Finding::warn("cri", error.to_string(), NAME_IT),
    }
}

async fn api(host: &Host, is_node: bool) -> Finding {
    if !host.has_cluster(is_node) {
        return Finding::warn(
            "kubernetes",
            "not used, so policies come from files only",
            "Run in the agent's pod, or set KUBECONFIG.",
        );
    }
    let ask = async {
        anyhow::Ok(timeout(PATIENCE, kubernetes::access::lacking(host.cluster().await?.0)).await??)
    };
    match ask.await {
        Ok(lacking) if lacking.is_empty() => {
            Finding::ok("kubernetes", "the CRD and every right are there")
        }
        Ok(lacking) => Finding::fail(
            "kubernetes",
            format!("it lacks {}", lacking.join(", ")),
            "Apply the chart's CRD and ClusterRole.",
        ),
        Err(error) => Finding::fail(
            "kubernetes",
            error.to_string(),
            "Check the credentials, and the network from here to the API server.",
        ),
    }
}

/// Counts the drift events of the last hour by the writer's process name. Returns `None` if no
/// agent answers.
async fn recent_writers(admin: &AdminSocket) -> Option<BTreeMap<String, usize>> {
    let filter = EventFilter {
        types: vec!["drift".into()],
        since: Some(Duration::from_hours(1)),
        ..Default::default()
    };
    let mut events = admin.connect().await.ok()?.events(filter).await.ok()?;
    let mut writers = BTreeMap::new();
    while let Some(event) = events.next().await.ok()? {
        let event = event.parse().ok()?;
        *writers
            .entry(event["writer"]["comm"].as_str().unwrap_or("an unknown process").into())
            .or_default() += 1;
    }
    Some(writers)
}

fn rivals(host: &Host, writers: &BTreeMap<String, usize>) -> Finding {
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    let running = processes
        .filter_map(|process| process.stat().ok())
        .filter(|stat| RIVALS.contains(&stat.comm.as_str()));
    let mut signs: Vec<_> = running.map(|stat| format!("{} is running", stat.comm)).collect();
    signs.extend(
        registration::rival(&host.hook_registration_dir)
            .map(|(file, hook)| format!("{} takes the hook {hook}", file.display())),
    );
    let mut writers: Vec<_> = writers.iter().collect();
    writers.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    signs.extend(
        writers
            .iter()
            .take(3)
            .map(|(name, count)| format!("{name} caused {count} of the last hour's drifts")),
    );
    if signs.is_empty() {
        Finding::ok("rivals", "none found")
    } else {
        Finding::warn("rivals", signs.join("; "), RIVAL_ADVICE)
    }
}
