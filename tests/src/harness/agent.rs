//! The agent under test, with folders and sockets of its own.

use std::{
    cell::RefCell,
    fs::{self, File},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    sync::atomic::{AtomicU16, Ordering},
    thread,
};

use cgwarden_proto::{
    admin::{self, admin_client::AdminClient},
    hooks::{
        ContainerResourceHookRequest, ContainerResourceHookResponse, PodSandboxHookRequest,
        PodSandboxHookResponse, runtime_hook_service_client::RuntimeHookServiceClient,
    },
};
use serde_json::Value;
use tonic::{
    Status,
    transport::{Channel, Endpoint},
};

use super::{until, wait_for};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    PreCreate,
    PreStart,
    PostStart,
    PreUpdate,
    PostStop,
}

pub struct Agent {
    /// A number that is unique in this guest. It keeps the scenarios' ports and cgroups apart.
    pub number: u16,
    pub folder: PathBuf,
    /// The `cgwarden` beside this program, unless a scenario names another.
    pub program: PathBuf,
    pub flags: Vec<String>,
    /// Whether hooks have the default `--hook-timeout`. Otherwise it is long enough for emulation.
    pub has_real_deadline: bool,
    pub runtime: tokio::runtime::Runtime,
    running: RefCell<Option<Running>>,
}

struct Running {
    process: Child,
    hooks: Channel,
    admin: Channel,
}

impl Agent {
    /// Starts an agent with these flags. It resyncs only hourly, so a resync cannot hide a missed event.
    pub fn start(flags: &str) -> Self {
        let agent = Self::prepare(flags);
        agent.launch(None);
        agent
    }

    /// Starts an agent with a policy called `p`.
    pub fn with_policy(spec: &str) -> Self {
        let agent = Self::prepare("");
        agent.write_policy("p", spec);
        agent.launch(None);
        agent
    }

    /// Creates an agent's folders without starting it. [`Self::launch`] starts it.
    pub fn prepare(flags: &str) -> Self {
        static NUMBERS: AtomicU16 = AtomicU16::new(1);
        let number = NUMBERS.fetch_add(1, Ordering::Relaxed);
        let folder = std::env::temp_dir().join(format!("cgwarden-{}-{number}", std::process::id()));
        for name in ["policies", "hookserver.d"] {
            fs::create_dir_all(folder.join(name)).unwrap();
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self {
            number,
            folder,
            program: std::env::current_exe().unwrap().with_file_name("cgwarden"),
            flags: flags.split_whitespace().map(Into::into).collect(),
            has_real_deadline: false,
            runtime,
            running: RefCell::default(),
        }
    }

    /// Prepares an agent that touches only its own folder. A subfolder stands in for the cgroup tree.
    pub fn over_plain_folder() -> Self {
        let mut agent =
            Self::prepare("--observer inotify --kubernetes off --dbus-socket off --cgroup-root");
        let root = agent.folder.join("cgroup");
        fs::create_dir(&root).unwrap();
        File::create(root.join("cgroup.controllers")).unwrap();
        agent.flags.push(root.display().to_string());
        agent
    }

    /// Returns a `cgwarden` command that uses this agent's folders and sockets.
    ///
    /// `confinement` names a mode of the `confine` program, such as `without-btf`.
    pub fn command(&self, confinement: Option<&str>) -> Command {
        let program = &self.program;
        let mut command = Command::new(if confinement.is_some() {
            "/bin/confine".as_ref()
        } else {
            program.as_path()
        });
        confinement.inspect(|how| _ = command.arg(how).arg(program));
        for (variable, name) in [
            ("POLICY_DIR", "policies"),
            ("STATE_DIR", "state"),
            ("HOOK_SOCKET", "hooks.sock"),
            ("ADMIN_SOCKET", "admin.sock"),
            ("NRI_SOCKET", "nri.sock"),
            ("CRI_SOCKET", "cri.sock"),
            ("HOOK_REGISTRATION_DIR", "hookserver.d"),
        ] {
            command.env(format!("CGWARDEN_{variable}"), self.folder.join(name));
        }
        // With a host of its own, the agent looks for the runtime's socket in the usual places.
        if self.folder.join("host").exists() {
            command
                .env_remove("CGWARDEN_CRI_SOCKET")
                .env("CGWARDEN_HOST_ROOT", self.folder.join("host"));
        }
        if self.folder.join("kubeconfig").exists() {
            command.env("KUBECONFIG", self.folder.join("kubeconfig"));
        }
        command.env("CGWARDEN_METRICS_ADDR", self.address()).env("CGWARDEN_RESYNC", "1h");
        // A system call that the filter lacks must not go unnoticed.
        command.env("CGWARDEN_SECCOMP", "kill");
        command.env("CGWARDEN_PIN_DIR", self.pin_dir());
        if !self.has_real_deadline {
            command.env("CGWARDEN_HOOK_TIMEOUT", "15s");
        }
        command.env("CGWARDEN_OBSERVER", if confinement.is_some() { "auto" } else { "ebpf" });
        command
    }

    /// Starts the process, and waits until it is ready.
    pub fn launch(&self, confinement: Option<&str>) {
        self.spawn(confinement, "", self.open_log());
    }

    /// Starts the process with more flags, for this run only.
    pub fn launch_with_flags(&self, more_flags: &str) {
        self.spawn(None, more_flags, self.open_log());
    }

    pub fn launch_with_log(&self, confinement: Option<&str>, log: Stdio) {
        self.spawn(confinement, "", log);
    }

    fn open_log(&self) -> Stdio {
        File::options().create(true).append(true).open(self.folder.join("log")).unwrap().into()
    }

    fn spawn(&self, confinement: Option<&str>, more_flags: &str, log: Stdio) {
        let mut command = self.command(confinement);
        command.arg("run").args(&self.flags).args(more_flags.split_whitespace());
        let mut process = command.stderr(log).spawn().unwrap();
        until("the agent to be ready", || {
            assert!(process.try_wait().unwrap().is_none(), "the agent ended");
            // An agent that waits only for NRI counts as ready, because the scenario plays NRI later.
            self.http("/readyz").is_some_and(|(status, why)| status == 200 || why.contains("NRI"))
        });
        let connect = |name: &str| {
            let endpoint =
                Endpoint::try_from(format!("unix://{}", self.folder.join(name).display())).unwrap();
            self.runtime.block_on(endpoint.connect()).unwrap()
        };
        self.running.replace(Some(Running {
            process,
            hooks: connect("hooks.sock"),
            admin: connect("admin.sock"),
        }));
    }

    /// Kills the agent with SIGKILL, if it is running.
    pub fn kill(&self) {
        if let Some(Running { mut process, .. }) = self.running.take() {
            process.kill().unwrap();
            let signal = process.wait().unwrap().signal();
            if signal == Some(nix::libc::SIGSYS) {
                let log = Command::new("/bin/dmesg").output().unwrap().stdout;
                let log = String::from_utf8_lossy(&log);
                eprintln!(
                    "seccomp has killed the agent: {:?}",
                    log.lines().rfind(|line| line.contains("syscall="))
                );
                assert!(thread::panicking());
            }
        }
    }

    /// Sends SIGTERM, and checks that the agent exits successfully.
    pub fn terminate(&self) {
        self.signal(nix::sys::signal::SIGTERM);
        assert!(self.running.take().unwrap().process.wait().unwrap().success());
    }

    pub fn signal(&self, signal: nix::sys::signal::Signal) {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.pid().cast_signed()), signal)
            .unwrap();
    }

    /// Runs `work` while SIGSTOP holds the agent, as if the agent were too busy to react.
    pub fn while_frozen<T>(&self, work: impl FnOnce() -> T) -> T {
        super::freeze(self.pid());
        let result = work();
        self.signal(nix::sys::signal::SIGCONT);
        result
    }

    pub fn pid(&self) -> u32 {
        self.running.borrow().as_ref().unwrap().process.id()
    }

    pub fn is_running(&self) -> bool {
        self.running.borrow().is_some()
    }

    pub fn hook_channel(&self) -> Channel {
        self.running.borrow().as_ref().unwrap().hooks.clone()
    }

    pub fn container_hook(
        &self,
        hook: Hook,
        request: ContainerResourceHookRequest,
    ) -> Result<ContainerResourceHookResponse, Status> {
        self.call(&self.hook_channel(), hook, request)
    }

    pub fn call(
        &self,
        channel: &Channel,
        hook: Hook,
        request: ContainerResourceHookRequest,
    ) -> Result<ContainerResourceHookResponse, Status> {
        let mut client = RuntimeHookServiceClient::new(channel.clone());
        let reply = self.runtime.block_on(async {
            match hook {
                Hook::PreCreate => client.pre_create_container_hook(request).await,
                Hook::PreStart => client.pre_start_container_hook(request).await,
                Hook::PostStart => client.post_start_container_hook(request).await,
                Hook::PreUpdate => client.pre_update_container_resources_hook(request).await,
                Hook::PostStop => client.post_stop_container_hook(request).await,
            }
        });
        reply.map(tonic::Response::into_inner)
    }

    pub fn pod_starts(&self, request: PodSandboxHookRequest) -> PodSandboxHookResponse {
        let mut client = RuntimeHookServiceClient::new(self.hook_channel());
        self.runtime.block_on(client.pre_run_pod_sandbox_hook(request)).unwrap().into_inner()
    }

    pub fn pod_stopped(&self, request: PodSandboxHookRequest) -> PodSandboxHookResponse {
        let mut client = RuntimeHookServiceClient::new(self.hook_channel());
        self.runtime.block_on(client.post_stop_pod_sandbox_hook(request)).unwrap().into_inner()
    }

    pub fn admin(&self) -> AdminClient<Channel> {
        AdminClient::new(self.running.borrow().as_ref().unwrap().admin.clone())
    }

    pub fn containers(&self) -> Vec<admin::Container> {
        self.runtime
            .block_on(self.admin().get(admin::GetRequest {}))
            .unwrap()
            .into_inner()
            .containers
    }

    pub fn explain(&self, target: &str) -> admin::ExplainResponse {
        self.runtime
            .block_on(self.admin().explain(admin::ExplainRequest { target: target.into() }))
            .unwrap()
            .into_inner()
    }

    /// Waits until a setting of a pod's or container's own cgroup is in a state.
    #[track_caller]
    pub fn expect_state(&self, target: &str, file: &str, state: &str) -> admin::Setting {
        wait_for(&format!("{file} to be {state}"), || {
            let settings = self.explain(target).settings;
            let own = settings
                .iter()
                .find(|setting| setting.file == file && setting.id == settings[0].id);
            own.filter(|setting| setting.state == state).cloned().ok_or_else(|| format!("{own:?}"))
        })
    }

    pub fn events(&self, kind: &str) -> Vec<Value> {
        self.runtime.block_on(async {
            let request = admin::EventsRequest { types: vec![kind.into()], ..Default::default() };
            let mut stream = self.admin().events(request).await.unwrap().into_inner();
            let mut events = Vec::new();
            while let Some(event) = stream.message().await.unwrap() {
                events.push(serde_json::from_str(&event.json).unwrap());
            }
            events
        })
    }

    /// Waits for this many events of a type, and fails if there are more.
    #[track_caller]
    pub fn expect_events(&self, kind: &str, count: usize) -> Vec<Value> {
        let events = wait_for(&format!("{count} {kind} events"), || {
            let events = self.events(kind);
            if events.len() >= count { Ok(events) } else { Err(events) }
        });
        assert_eq!(events.len(), count, "{events:#?}");
        events
    }

    /// Waits for an event of a type whose JSON contains `text`.
    #[track_caller]
    pub fn expect_event(&self, kind: &str, text: &str) -> Value {
        wait_for(&format!("a {kind} event with {text}"), || {
            let events = self.events(kind);
            events.iter().find(|event| event.to_string().contains(text)).cloned().ok_or(events)
        })
    }

    pub fn pin_dir(&self) -> PathBuf {
        Path::new("/sys/fs/bpf").join(self.folder.file_name().unwrap())
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", 20_000 + self.number)
    }

    pub fn http(&self, path: &str) -> Option<(u16, String)> {
        super::http(&self.address(), &format!("GET {path}"), "text/plain", "")
    }

    pub fn cli(&self, arguments: &str) -> Output {
        self.command(None).args(arguments.split(' ')).output().unwrap()
    }

    /// Runs a command that must succeed, and returns its standard output.
    #[track_caller]
    pub fn done(&self, arguments: &str) -> String {
        let Output { status, stdout, stderr } = self.cli(arguments);
        let printed = String::from_utf8(stdout).unwrap();
        assert!(status.success(), "{printed}{}", String::from_utf8_lossy(&stderr));
        printed
    }

    /// Runs a command that must fail, and returns its standard error.
    #[track_caller]
    pub fn refused(&self, arguments: &str) -> String {
        let output = self.cli(arguments);
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    }

    /// Opens the agent's database, as another program would.
    pub fn database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.folder.join("state/state.db")).unwrap()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.join("log")).unwrap_or_default()
    }

    /// Builds a policy document from the fields of its `spec`. Without a selector it selects every pod.
    pub fn policy_text(name: &str, spec: &str) -> String {
        let selector = if spec.contains("selector") { "" } else { "selector: {}, " };
        format!(
            "apiVersion: cgwarden.io/v1alpha1\nkind: CgroupPolicy\nmetadata: {{name: {name}}}\nspec: {{{selector}{spec}}}\n"
        )
    }

    pub fn policy_path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("policies/{name}.yaml"))
    }

    pub fn write_policy(&self, name: &str, spec: &str) {
        fs::write(self.policy_path(name), Self::policy_text(name, spec)).unwrap();
    }

    /// Writes a document of another kind, given with its version as `group/version/Kind`.
    pub fn write_object(&self, kind: &str, metadata: &Value, spec: &Value) {
        let (version, kind) = kind.rsplit_once('/').unwrap();
        let object = serde_json::json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec});
        fs::write(
            self.policy_path(&format!("{kind}-{}", metadata["name"].as_str().unwrap())),
            object.to_string(),
        )
        .unwrap();
    }

    /// Returns the pods that `rollout status` lists.
    pub fn rollouts(&self) -> Vec<admin::Rollout> {
        self.runtime
            .block_on(self.admin().rollouts(admin::RolloutsRequest {}))
            .unwrap()
            .into_inner()
            .pods
    }

    /// Waits until a pod is at a stage, for a reason that contains `text`.
    #[track_caller]
    pub fn expect_rollout(&self, pod: &str, stage: &str, text: &str) {
        wait_for(&format!("{pod} to be at {stage} with {text}"), || {
            let all = self.rollouts();
            let is_it = |found: &admin::Rollout| {
                found.pod == pod && found.stage == stage && found.reason().contains(text)
            };
            if all.iter().any(is_it) { Ok(()) } else { Err(all) }
        });
    }

    /// Writes a policy, or removes it, and waits until the agent has loaded the change.
    pub fn set_policy(&self, name: &str, spec: Option<&str>) {
        let before = self.events("policy").len();
        match spec {
            Some(spec) => self.write_policy(name, spec),
            None => fs::remove_file(self.policy_path(name)).unwrap(),
        }
        self.expect_events("policy", before + 1);
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.kill();
        // Most agents have pins, and nothing waits for their programs to go.
        let _ = fs::remove_dir_all(self.pin_dir());
        if thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "The end of the agent's log:\n{}",
                lines[lines.len().saturating_sub(30)..].join("\n")
            );
        } else {
            // The removal fails if the scenario has mounted something in the folder, which is harmless.
            let _ = fs::remove_dir_all(&self.folder);
        }
    }
}
