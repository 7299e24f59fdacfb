//! The poller, the echo server, the tight writer and the memory hog, each in a process of its own.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command},
    thread,
    time::{Duration, Instant},
};

use cgwarden_proto::hooks::{
    ContainerResourceHookRequest, ContainerResourceHookResponse, PodSandboxHookRequest,
    PodSandboxHookResponse,
    runtime_hook_service_server::{RuntimeHookService, RuntimeHookServiceServer},
};
use nix::{sys::signal, unistd::Pid};
use tonic::{Request, Response, Status};

/// It is killed when this is dropped.
pub struct Helper(pub Child);

impl Helper {
    /// This program again, with what it prints in `log`.
    pub fn start(arguments: &[&str], log: &Path) -> Self {
        let log = File::options().create(true).append(true).open(log).unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        Self(command.arg0("cgwarden-bench").args(arguments).stdout(log).spawn().unwrap())
    }

    pub fn pause(&self) {
        crate::harness::freeze(self.0.id());
    }

    pub fn resume(&self) {
        signal::kill(Pid::from_raw(self.0.id().cast_signed()), signal::SIGCONT).unwrap();
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// Each file and its value, from lines of `PATH VALUE`.
pub fn read_list(list: &str) -> Vec<(PathBuf, String)> {
    let text = fs::read_to_string(list).unwrap();
    text.lines()
        .map(|line| line.split_once(' ').unwrap())
        .map(|(path, value)| (path.into(), format!("{value}\n")))
        .collect()
}

pub fn poll(list: &str, milliseconds: u64) {
    let (settings, period) = (read_list(list), Duration::from_millis(milliseconds));
    loop {
        let started = Instant::now();
        for (path, value) in &settings {
            if fs::read_to_string(path).is_ok_and(|found| found != *value) {
                fs::write(path, value).unwrap();
            }
        }
        thread::sleep(period.saturating_sub(started.elapsed()));
    }
}

/// Writes these files in turn, for good and as fast as it can.
pub fn flood(text: &str, paths: &[&str]) {
    let files: Vec<_> =
        paths.iter().map(|path| File::options().write(true).open(path).unwrap()).collect();
    for mut file in files.iter().cycle() {
        file.write_all(text.as_bytes()).unwrap();
    }
}

/// Joins a cgroup, and takes more than any container here may have.
pub fn hog(procs: &str) {
    fs::write(procs, std::process::id().to_string()).unwrap();
    crate::helpers::hog("128");
}

struct Echo;

type Reply<T> = Result<Response<T>, Status>;

fn pod(request: Request<PodSandboxHookRequest>) -> Response<PodSandboxHookResponse> {
    let PodSandboxHookRequest { labels, annotations, cgroup_parent, resources, .. } =
        request.into_inner();
    Response::new(PodSandboxHookResponse { labels, annotations, cgroup_parent, resources })
}

fn container(
    request: Request<ContainerResourceHookRequest>,
) -> Response<ContainerResourceHookResponse> {
    let ContainerResourceHookRequest {
        container_annotations,
        container_resources,
        pod_cgroup_parent,
        container_envs,
        ..
    } = request.into_inner();
    Response::new(ContainerResourceHookResponse {
        container_annotations,
        container_resources,
        pod_cgroup_parent,
        container_envs,
    })
}

macro_rules! echo {
    ($($hook:ident $answer:ident $request:ident $response:ident,)*) => {
        #[tonic::async_trait]
        impl RuntimeHookService for Echo {
            $(async fn $hook(&self, request: Request<$request>) -> Reply<$response> {
                Ok($answer(request))
            })*
        }
    };
}

echo! {
    pre_run_pod_sandbox_hook pod PodSandboxHookRequest PodSandboxHookResponse,
    post_stop_pod_sandbox_hook pod PodSandboxHookRequest PodSandboxHookResponse,
    pre_create_container_hook container ContainerResourceHookRequest ContainerResourceHookResponse,
    pre_start_container_hook container ContainerResourceHookRequest ContainerResourceHookResponse,
    post_start_container_hook container ContainerResourceHookRequest ContainerResourceHookResponse,
    post_stop_container_hook container ContainerResourceHookRequest ContainerResourceHookResponse,
    pre_update_container_resources_hook container ContainerResourceHookRequest ContainerResourceHookResponse,
}

pub fn echo(socket: &str) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let calls = tokio_stream::wrappers::UnixListenerStream::new(
            tokio::net::UnixListener::bind(socket).unwrap(),
        );
        tonic::transport::Server::builder()
            .serve_with_incoming(RuntimeHookServiceServer::new(Echo), calls)
            .await
            .unwrap();
    });
}
