//! `cgwarden set`, `unset` and `apply`, which are one request.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{anyhow, bail, ensure};
use cgwarden_model::{
    document::Problem,
    policy::{Manager, typed_rules},
    setting::{File, Invalid},
};
use cgwarden_proto::admin::ClaimRequest;

use super::{
    changes, check,
    client::{AdminSocket, milliseconds, refusal, target},
    output::Output,
};

const USUAL_MANAGER: &str = "operator";

#[derive(Debug, clap::Args)]
struct Common {
    /// namespace/pod/container, the start of a container id, or namespace/pod for the pod's own cgroup
    #[arg(value_parser = target)]
    target: String,
    /// Only show what would change
    #[arg(long)]
    dry_run: bool,
    /// Why, for `explain` and the history
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    socket: AdminSocket,
    #[command(flatten)]
    output: Output,
}

#[derive(Debug, Default, clap::Args)]
struct Terms {
    /// Take over settings that another manager has at another value. Its claim comes back when this one ends
    #[arg(long)]
    force_conflicts: bool,
    /// End the claims after this long, such as 1h
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    ttl: Option<Duration>,
    /// Raise the pod's limit by as much as the container's
    #[arg(long)]
    with_pod: bool,
}

#[derive(Debug, clap::Args)]
pub struct Set {
    #[command(flatten)]
    common: Common,
    /// Such as memory.max=1Gi, cpu.max=1500m or memory.high=80%
    #[arg(required = true, value_name = "FILE=VALUE", value_parser = assignment)]
    values: Vec<(String, String)>,
    /// Whose claims these are
    #[arg(long, value_name = "NAME", default_value = USUAL_MANAGER, value_parser = manager)]
    manager: String,
    #[command(flatten)]
    terms: Terms,
}

#[derive(Debug, clap::Args)]
pub struct Unset {
    #[command(flatten)]
    common: Common,
    /// Such as memory.max
    #[arg(required = true, value_name = "FILE", value_parser = file)]
    files: Vec<String>,
    /// Whose claims these are
    #[arg(long, value_name = "NAME", default_value = USUAL_MANAGER, value_parser = manager)]
    manager: String,
}

#[derive(Debug, clap::Args)]
pub struct Apply {
    #[command(flatten)]
    common: Common,
    /// A YAML or JSON map from file names to values; - is standard input
    #[arg(short, long, value_name = "FILE")]
    filename: PathBuf,
    /// Whose claims these are. Its others on this target are released
    #[arg(long, value_name = "NAME", value_parser = manager)]
    manager: String,
    #[command(flatten)]
    terms: Terms,
}

fn assignment(text: &str) -> Result<(String, String), Invalid> {
    let (name, value) = text.split_once('=').ok_or_else(|| Invalid::new(text, "FILE=VALUE"))?;
    typed_rules(name, value).map(|_| (name.into(), value.into()))
}

fn file(name: &str) -> Result<String, Invalid> {
    File::unified(name).map(|_| name.into())
}

fn manager(name: &str) -> Result<String, Invalid> {
    Manager::operator_name(name).map(|_| name.into())
}

impl Set {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut values = BTreeMap::<String, String>::new();
        for (name, value) in self.values {
            // A file with a line for each device can be named once for each.
            values
                .entry(name)
                .and_modify(|lines| *lines = format!("{lines}\n{value}"))
                .or_insert(value);
        }
        self.common
            .send(&self.terms, ClaimRequest { manager: self.manager, values, ..Default::default() })
            .await
    }
}

impl Unset {
    pub async fn run(self) -> anyhow::Result<()> {
        let request =
            ClaimRequest { manager: self.manager, release: self.files, ..Default::default() };
        self.common.send(&Terms::default(), request).await
    }
}

impl Apply {
    pub async fn run(self) -> anyhow::Result<()> {
        let (mut values, files) = (BTreeMap::new(), check::load(&self.filename));
        // A failed export leaves an empty file or folder, which must not release every claim.
        ensure!(!files.is_empty(), "{} has no YAML or JSON file", self.filename.display());
        for loaded in files {
            ensure!(
                !loaded.documents.is_empty(),
                "{} is empty; {{}} releases all of a manager's claims",
                loaded.origin
            );
            for document in loaded.documents {
                let located = |problem: Problem| anyhow!(problem.in_file(&loaded.origin));
                let tree = document.map_err(located)?;
                for (name, value) in tree.read::<BTreeMap<String, String>>().map_err(located)? {
                    let line = tree.get(&name).map_or(tree.line, |field| field.line);
                    typed_rules(&name, &value)
                        .map_err(|why| anyhow!("{}:{line}: {why}", loaded.origin))?;
                    ensure!(
                        !values.contains_key(&name),
                        "{}:{line}: {name} is set twice",
                        loaded.origin
                    );
                    values.insert(name, value);
                }
            }
        }
        let request =
            ClaimRequest { manager: self.manager, values, exact: true, ..Default::default() };
        self.common.send(&self.terms, request).await
    }
}

impl Common {
    async fn send(self, terms: &Terms, request: ClaimRequest) -> anyhow::Result<()> {
        let request = ClaimRequest {
            target: self.target,
            force_conflicts: terms.force_conflicts,
            ttl_milliseconds: terms.ttl.map(milliseconds),
            with_pod: terms.with_pod,
            reason: self.reason,
            dry_run: self.dry_run,
            ..request
        };
        let changes = self
            .socket
            .connect()
            .await?
            .apply(request)
            .await
            .map_err(refusal)?
            .into_inner()
            .changes;
        changes::report(&changes, &self.output, "No value changes.")?;
        if self.dry_run {
            eprintln!("This was a dry run.");
        } else if changes.iter().any(|change| change.state == "refused") {
            bail!("the claim stands, but a value is refused; unset releases it");
        }
        Ok(())
    }
}
