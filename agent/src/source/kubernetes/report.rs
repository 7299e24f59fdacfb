//! Makes this node's `CgroupNode` from the engine's state.

use std::{cell::Cell, time::Duration};

use cgwarden_cluster::{PolicyObject, ReportSource, RequestError, Snapshot};
use cgwarden_model::{
    fleet::{NodeReport, PolicyReport, Truth},
    identity::Name,
    policy::Catalog,
    setting::{Controller, File, Reading, v1},
};
use tokio::time::{sleep, timeout};

use super::watch::WatchContext;
use crate::{
    engine::{
        Engine,
        verdicts::{self, Verdicts},
    },
    observer::{Choice, backend_name},
    plan::Pause,
};

/// The first report waits this long for the agent to be ready. It would lack pods before that.
const READINESS_TIMEOUT: Duration = Duration::from_secs(30);

struct Source<'a> {
    context: &'a WatchContext,
    is_failing: Cell<bool>,
}

pub async fn publish(context: &WatchContext) {
    context.listed().await;
    let readiness = async {
        while context.engine.read(|state| state.readiness.check()).is_err() {
            sleep(Duration::from_millis(250)).await;
        }
    };
    // An agent that does not turn ready still reports its version and what its node lacks.
    let _ = timeout(READINESS_TIMEOUT, readiness).await;
    let source = Source { context, is_failing: Cell::new(false) };
    cgwarden_cluster::publish(context.client.clone(), &context.node, &source).await;
}

impl ReportSource for Source<'_> {
    async fn changed(&self) {
        self.context.engine.changes().for_report.notified().await;
    }

    fn snapshot(&self) -> Option<Snapshot> {
        let WatchContext { engine, node_uid, policies, .. } = self.context;
        let node_uid = node_uid.borrow().clone()?;
        // The cluster's policies are loaded on this thread, so the counts are for the generations in the cache.
        let Verdicts { mut by_policy, is_changing } = verdicts::count(engine);
        let (catalog, mode) =
            engine.read(|state| (state.context.catalog().clone(), state.context.mode()));
        let mut listed = Vec::new();
        for object in policies.borrow().values() {
            listed.extend(of_cluster_policy(object, by_policy.remove(&*object.name), &catalog));
        }
        let of_files = by_policy.into_iter();
        listed.extend(
            of_files.map(|(name, counts)| PolicyReport { name: name.to_string(), ..counts }),
        );

        let mode = match mode.pause {
            Some(Pause::Restored) => "restore",
            Some(Pause::Until(_)) => "pause",
            None if mode.audit => "audit",
            None => "enforce",
        };
        let mut report = NodeReport {
            version: env!("CARGO_PKG_VERSION").into(),
            mode: mode.into(),
            observer: backend_name(engine.observers()).into(),
            observers: engine.observers().iter().map(Choice::report).collect(),
            lacks: lacking_features(engine),
            agent_pod_uid: engine.config().node.own_pod.as_ref().map(ToString::to_string),
            ..NodeReport::default()
        };
        report.set_policies(listed);
        Some(Snapshot { node_uid, report, is_changing })
    }

    fn note_write(&self, result: Result<(), RequestError>) {
        self.context.engine.metrics().report_written(result.is_ok());
        if let (false, Err(error)) = (self.is_failing.replace(result.is_err()), result) {
            let message = format!(
                "cannot write this node's CgroupNode, so no policy's status counts it: {error}"
            );
            self.context.engine.warn(Name::default(), message);
        }
    }
}

/// Returns the entry for a policy of the cluster, if it selects a pod here or might if it were loaded.
fn of_cluster_policy(
    object: &PolicyObject,
    counts: Option<PolicyReport>,
    catalog: &Catalog,
) -> Option<PolicyReport> {
    let is_loaded =
        catalog.version(&object.name).is_some_and(|version| *version.document() == object.document);
    let valid = object.status.current("Valid", object.generation);
    // Every node would write its report for a policy that is simply invalid, and to no purpose.
    let is_valid_elsewhere = valid.is_some_and(|valid| valid.status == Truth::True);
    if counts.is_none() && (is_loaded || !is_valid_elsewhere) {
        return None;
    }
    let mut report = PolicyReport {
        name: object.name.clone(),
        uid: Some(object.uid.clone()),
        generation: Some(object.generation),
        ..counts.unwrap_or_default()
    };
    if !is_loaded {
        report.set_problem("the agent has not loaded this generation; its warnings say why");
    }
    Some(report)
}

/// Returns the controllers that pods lack, the files that this kernel lacks, and swap if there is none.
fn lacking_features(engine: &Engine) -> Vec<String> {
    let (tree, node) = (engine.tree(), engine.read(|state| state.context.node().clone()));
    let mut lacks = Vec::new();
    if let Some(pods) = tree.find_kubepods() {
        let controllers = tree.lacking_controllers(&pods).into_iter();
        let usual = controllers.filter(|one| !matches!(one, Controller::Rdma | Controller::Misc));
        lacks.extend(usual.map(|controller| format!("the {} controller", controller.name())));
        for file in
            [File::CpuBurst, File::CpuIdle, File::MemoryMin, File::MemoryLow, File::MemoryHigh]
        {
            let is_there = |own: File| tree.read(&pods, &own.into()) != Reading::NoFile;
            if !v1::files(file, &node).into_iter().any(is_there) {
                lacks.push(file.to_string());
            }
        }
    }
    if !node.has_swap {
        lacks.push("swap".into());
    }
    lacks
}
