//! Compiles the kernel programs. Their object is checked in, so `cargo build` needs no BPF toolchain.

use std::{env, fmt::Write, fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::{
    host::{self, Run, command},
    rust_sources,
};

const OBJECT: &str = "agent/bpf/observer.o";
/// This file holds a hash of the sources and the object, which shows whether the object is stale.
const STAMP: &str = "agent/bpf/observer.sha256";
const SOURCES: [&str; 5] = [
    "agent-common/src",
    "agent-ebpf/src",
    "agent-ebpf/Cargo.toml",
    "agent-ebpf/Cargo.lock",
    "xtask/src/ebpf.rs",
];
const LINKER_VERSION: &str = "0.13.0";

pub fn update() -> Result<()> {
    fs::copy(Toolchain::find()?.build()?, OBJECT)?;
    Ok(fs::write(STAMP, stamp()?)?)
}

pub fn check() -> Result<()> {
    ensure!(
        fs::read_to_string(STAMP)? == stamp()?,
        "{OBJECT} was not built from these sources; run `cargo xtask build-ebpf`"
    );
    let toolchain = Toolchain::find()?;
    command("cargo fmt --check").current_dir("agent-ebpf").run()?;
    toolchain.cargo("clippy")?.args(["--", "--deny", "warnings"]).run()?;
    toolchain.build().map(drop)
}

fn stamp() -> Result<String> {
    let mut paths = vec![PathBuf::from(OBJECT)];
    for source in SOURCES {
        match fs::read_dir(source) {
            Ok(entries) => paths.extend(entries.flatten().map(|entry| entry.path())),
            Err(_) => paths.push(source.into()),
        }
    }
    paths.sort();
    let mut hash = Sha256::new();
    for path in paths {
        hash.update(Sha256::digest(
            fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?,
        ));
    }
    let mut text = String::new();
    hash.finalize().iter().try_for_each(|byte| write!(text, "{byte:02x}"))?;
    Ok(text + "\n")
}

struct Toolchain {
    llvm: PathBuf,
    linker: PathBuf,
    /// The sources of `core`.
    library: PathBuf,
}

impl Toolchain {
    fn find() -> Result<Self> {
        let rustc = command("rustc -vV").read()?;
        let field = |name: &str| {
            rustc
                .lines()
                .find_map(|line| line.strip_prefix(name))
                .with_context(|| format!("rustc -vV shows no {name}"))
        };
        // The linker reads the compiler's bitcode, so the two need the same LLVM.
        let major = field("LLVM version: ")?.split('.').next().unwrap_or_default();
        host::install(&[
            &format!("llvm-{major}-dev"),
            &format!("libpolly-{major}-dev"),
            "libzstd-dev",
        ])?;
        let llvm = PathBuf::from(format!("/usr/lib/llvm-{major}"));

        let root = host::cache(&format!("bpf-linker-{LINKER_VERSION}-llvm-{major}"))?;
        let linker = root.join("bin/bpf-linker");
        if !linker.exists() {
            host::announce("Building bpf-linker");
            command(&format!("cargo install --quiet bpf-linker --version {LINKER_VERSION} --locked --no-default-features --features llvm-{major} --root"))
                .arg(root)
                .env("LLVM_PREFIX", &llvm)
                .env("PATH", format!("{}/bin:{}", llvm.display(), env::var("PATH")?))
                .run()?;
        }
        Ok(Self { llvm, linker, library: rust_sources::library()? })
    }

    fn cargo(&self, subcommand: &str) -> Result<Command> {
        let mut flags = ["--cfg=bpf_target_arch=\"x86_64\"", "-Cdebuginfo=2", "-Clink-arg=--btf"]
            .map(String::from)
            .to_vec();
        flags.push(format!("-Clinker={}", self.linker.display()));
        // BTF records the paths of source files. Remap them, so that the object holds no local path.
        let cargo_home = env::var_os("CARGO_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cargo")));
        let registries = fs::read_dir(cargo_home.unwrap_or_default().join("registry/src"))
            .into_iter()
            .flatten()
            .flatten();
        let prefixes = [(host::workspace().into(), "cgwarden"), (self.library.clone(), "rust")];
        let prefixes =
            prefixes.into_iter().chain(registries.map(|registry| (registry.path(), "crates")));
        flags.extend(prefixes.map(|(from, to): (PathBuf, _)| {
            format!("--remap-path-prefix={}={to}", from.display())
        }));

        let mut cargo = command(&format!(
            "cargo {subcommand} --quiet --locked --release --target bpfel-unknown-none -Zbuild-std=core"
        ));
        cargo
            .current_dir("agent-ebpf")
            .env("CARGO_TARGET_DIR", host::scratch("ebpf")?)
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            // The BPF target has no prebuilt `core`, and building one is not a stable feature.
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.library);
        Ok(cargo)
    }

    fn build(&self) -> Result<PathBuf> {
        self.cargo("build")?.run()?;
        let folder = host::scratch("ebpf/bpfel-unknown-none/release")?;
        let (built, stripped) = (folder.join("cgwarden-ebpf"), folder.join("observer.o"));
        Command::new(self.llvm.join("bin/llvm-objcopy"))
            .arg("--strip-debug")
            .args([&built, &stripped])
            .run()?;
        Ok(stripped)
    }
}
