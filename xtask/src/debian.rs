//! Packages of any Debian suite, unpacked without installing them.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    arch::Arch,
    host::{self, Run, command},
};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// One suite, seen through an apt state of its own.
pub struct Suite {
    pub arch: Arch,
    state: PathBuf,
    /// All checkouts share the state, so only one task may have the suite open.
    _lock: File,
}

impl Suite {
    pub fn open(name: &str, arch: Arch) -> Result<Self> {
        host::install(&["debian-archive-keyring"])?;
        let state = host::cache(&arch.qualify(&format!("apt/{name}")))?;
        let lock = host::lock(&state)?;
        for folder in ["lists/partial", "cache/archives/partial", "empty"] {
            fs::create_dir_all(state.join(folder))?;
        }
        fs::write(state.join("status"), "")?;
        fs::write(
            state.join("sources.list"),
            format!("deb [arch={} signed-by={KEYRING}] {} {name} main\n", arch.name(), mirror()?),
        )?;
        let suite = Self { arch, state, _lock: lock };
        suite.apt("apt-get -qq update").run()?;
        Ok(suite)
    }

    fn apt(&self, line: &str) -> Command {
        let mut apt = command(line);
        for (option, name) in [
            ("Dir::State::Lists", "lists"),
            ("Dir::State::Status", "status"),
            ("Dir::Cache", "cache"),
            ("Dir::Etc::SourceList", "sources.list"),
            ("Dir::Etc::SourceParts", "empty"),
        ] {
            apt.arg(format!("-o={option}={}", self.state.join(name).display()));
        }
        apt.arg(format!("-o=APT::Architecture={}", self.arch.name()));
        apt.args(["-o=APT::Sandbox::User=", "-o=Acquire::Retries=3"]);
        apt
    }

    /// The first dependency of a package whose name starts with `prefix`.
    pub fn dependency(&self, package: &str, prefix: &str) -> Result<Option<String>> {
        Ok(self.dependencies(package)?.into_iter().find(|name| name.starts_with(prefix)))
    }

    /// Every direct dependency of a package.
    pub fn dependencies(&self, package: &str) -> Result<Vec<String>> {
        let listed = self.apt("apt-cache depends").arg(package).read()?;
        let names = listed.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
        Ok(names.map(str::to_owned).collect())
    }

    /// Unpacks a package into a folder that lasts until the next call, or until the suite is dropped.
    pub fn unpack(&self, package: &str) -> Result<PathBuf> {
        self.unpack_all(&[package.to_owned()])
    }

    /// Unpacks several packages into one such folder.
    pub fn unpack_all(&self, packages: &[String]) -> Result<PathBuf> {
        let folder = self.state.join("unpacked");
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir(&folder)?;
        self.apt("apt-get -qq download").args(packages).current_dir(&folder).run()?;
        for package in packages {
            command("dpkg-deb --extract")
                .arg(find(&folder, &format!("{package}_"))?)
                .arg(&folder)
                .run()?;
        }
        Ok(folder)
    }
}

/// Returns a file from the cache, after fetching it from a suite if it is missing.
pub fn download(
    name: &str,
    (suite, arch): (&str, Arch),
    fetch: impl FnOnce(&Suite) -> Result<PathBuf>,
) -> Result<PathBuf> {
    let path = host::cache(&arch.qualify("guest"))?.join(name);
    if !path.exists() {
        host::announce(&format!("Fetching {name} for {} from Debian {suite}", arch.name()));
        let suite = Suite::open(suite, arch)?;
        fs::rename(fetch(&suite)?, &path)?;
    }
    Ok(path)
}

/// The first file below a folder whose name starts with `prefix`.
pub fn find(folder: &Path, prefix: &str) -> Result<PathBuf> {
    let found =
        command("find").arg(folder).args(["-type", "f", "-name", &format!("{prefix}*")]).read()?;
    found
        .lines()
        .min_by_key(|path| path.len())
        .map(Into::into)
        .with_context(|| format!("{} has no {prefix}", folder.display()))
}

/// The Debian mirror that this machine's apt uses, unless `DEBIAN_MIRROR` names one.
pub fn mirror() -> Result<String> {
    if let Ok(mirror) = std::env::var("DEBIAN_MIRROR") {
        return Ok(mirror);
    }
    let sources = command("apt-get indextargets --no-release-info --format $(REPO_URI)").read()?;
    let mirror = sources.lines().find(|uri| uri.trim_end_matches('/').ends_with("/debian"));
    mirror
        .map(str::to_owned)
        .context("apt lists no Debian mirror here; set DEBIAN_MIRROR to the URL of one")
}
