//! Finds the mounted hierarchies, and the controllers of each.
//!
//! cgroups-rs detects cgroup v2 and lists the v1 mounts. It is not used for reads and writes: it
//! creates missing files, and turns a failed read into 0 or `max`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use cgroups_rs::fs::hierarchies::{UNIFIED_MOUNTPOINT, is_cgroup2_unified_mode, mountinfo_self};
use cgwarden_model::setting::Controller;
use procfs::process::Process;

use super::hierarchy::{Error, Hierarchy};

/// Returns at least one hierarchy.
pub(super) fn discover(root: Option<&Path>) -> Result<Vec<Hierarchy>, Error> {
    let root = match root {
        Some(path) => {
            fs::canonicalize(path).map_err(|source| Error::Open { path: path.into(), source })?
        }
        None => mounted_root()?,
    };
    if root.join("cgroup.controllers").exists() {
        return Ok(vec![Hierarchy::new(root, 0, false, Controller::ALL.into())?]);
    }

    let memberships = Process::myself()?.cgroups()?.0;
    let mut hierarchies: Vec<Hierarchy> = Vec::new();
    for mount in mountinfo_self().into_iter().filter(|mount| mount.mount_point.starts_with(&root)) {
        let has = |name: &str| mount.super_opts.iter().any(|option| option == name);
        let Some(membership) = memberships
            .iter()
            .find(|m| m.controllers.iter().any(|name| !name.is_empty() && has(name)))
        else {
            continue;
        };
        let id = membership.hierarchy.into();
        let controllers =
            Controller::ALL.into_iter().filter(|controller| has(controller.v1_name())).collect();
        if hierarchies.iter().all(|known| known.id != id) {
            hierarchies.push(Hierarchy::new(mount.mount_point, id, true, controllers)?);
        }
    }
    if hierarchies.is_empty() {
        return Err(Error::NoHierarchy(root));
    }
    // On a hybrid host v2 has whichever controllers v1 left it: usually none.
    let unified = root.join("unified");
    if let Ok(names) = fs::read_to_string(unified.join("cgroup.controllers")) {
        let listed = |controller: &Controller| {
            names.split_whitespace().any(|name| name == controller.name())
        };
        hierarchies.push(Hierarchy::new(
            unified,
            0,
            false,
            Controller::ALL.into_iter().filter(listed).collect(),
        )?);
    }
    Ok(hierarchies)
}

/// Returns the v2 mount, or the folder that holds the v1 mounts.
fn mounted_root() -> Result<PathBuf, Error> {
    let v1_mounts = mountinfo_self()
        .into_iter()
        .filter(|mount| mount.super_opts.iter().any(|option| option == "memory"));
    let mut roots: Vec<PathBuf> =
        v1_mounts.filter_map(|mount| mount.mount_point.parent().map(Into::into)).collect();
    if roots.is_empty() {
        if is_cgroup2_unified_mode() {
            return Ok(UNIFIED_MOUNTPOINT.into());
        }
        // cgroups-rs only knows the usual place of the v2 mount.
        let mounts = Process::myself()?.mountinfo()?.into_iter();
        roots.extend(
            mounts.filter(|mount| mount.fs_type == "cgroup2").map(|mount| mount.mount_point),
        );
    }
    roots
        .into_iter()
        .min_by_key(|root| root != Path::new(UNIFIED_MOUNTPOINT))
        .ok_or(Error::NotMounted)
}
