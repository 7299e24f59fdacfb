//! Commands, folders and packages on the developer's machine.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::progress;

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}

/// A folder for what is built from this checkout.
pub fn scratch(name: &str) -> Result<PathBuf> {
    made(workspace().join("target").join(name))
}

/// A scratch folder with nothing in it.
pub fn emptied(name: &str) -> Result<PathBuf> {
    fs::remove_dir_all(scratch(name)?)?;
    scratch(name)
}

/// A folder for downloads and tools, which all checkouts share.
pub fn cache(name: &str) -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    made(base.context("neither XDG_CACHE_HOME nor HOME is set")?.join("cgwarden").join(name))
}

/// Waits until no other task uses a folder of the cache, and keeps others out until the file is dropped.
pub fn lock(folder: &Path) -> Result<File> {
    let file = File::open(folder)?;
    if file.try_lock().is_err() {
        announce(&format!("Waiting for another task that uses {}", folder.display()));
        file.lock().with_context(|| format!("cannot lock {}", folder.display()))?;
    }
    Ok(file)
}

fn made(path: PathBuf) -> Result<PathBuf> {
    fs::create_dir_all(&path).with_context(|| format!("cannot make {}", path.display()))?;
    Ok(path)
}

/// A command from a line whose arguments hold no spaces.
pub fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

pub trait Run {
    fn run(&mut self) -> Result<()>;

    /// Runs the command, and returns what it printed.
    fn read(&mut self) -> Result<String>;

    /// Runs the command without showing its output, and returns whether it succeeded.
    fn succeeds(&mut self) -> bool;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot run {self:?}"))?;
        ensure!(status.success(), "{self:?} ended with {status}");
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| format!("cannot run {self:?}"))?;
        ensure!(output.status.success(), "{self:?} ended with {}", output.status);
        Ok(String::from_utf8(output.stdout)?.trim().to_owned())
    }

    fn succeeds(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }
}

/// Installs those of these Debian packages that are missing.
pub fn install(packages: &[&str]) -> Result<()> {
    let is_installed = |package: &&str| {
        let status =
            command("dpkg-query --show --showformat=${db:Status-Status}").arg(package).output();
        status.is_ok_and(|status| status.stdout == b"installed")
    };
    let missing: Vec<_> =
        packages.iter().copied().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    ensure!(
        command("apt-get --version").succeeds(),
        "this task needs Debian or a relative of it, to install {}",
        missing.join(" ")
    );
    announce(&format!("Installing {}", missing.join(" ")));
    let apt = format!(
        "{} env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600",
        sudo()?
    );
    // A third party's repository may be out of reach. If one that matters is, the install fails.
    command(&apt).arg("update").succeeds();
    command(&apt).args(["install", "--no-install-recommends"]).args(missing).read().map(drop)
}

/// The prefix for a command that needs root: `sudo`, or nothing for root itself.
pub fn sudo() -> Result<&'static str> {
    Ok(if command("id -u").read()? == "0" { "" } else { "sudo" })
}

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().fold(String::new(), |text, byte| format!("{text}{byte:02x}"))
}

/// Says what the current step is doing now.
pub fn announce(text: &str) {
    eprintln!("--> {text}");
    progress::detail(text);
}
