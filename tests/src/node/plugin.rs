//! A second NRI plugin, which gives each container of one pod the same resources.

use std::{net::Shutdown, os::unix::net::UnixStream, thread};

use cgwarden_proto::nri::{
    ConfigureResponse, ContainerAdjustment, ContainerRequest, CreateContainerResponse,
    LinuxContainerAdjustment, LinuxResources, RegisterPluginRequest, Request,
};
use prost::Message;

use crate::harness::ttrpc::{TO_PLUGIN, TO_RUNTIME, Ttrpc};

const CREATE_CONTAINER: i32 = 0x8;

/// It is connected until this is dropped.
pub struct Plugin(UnixStream);

impl Plugin {
    pub fn connect(index: &str, pod: &'static str, resources: LinuxResources) -> Self {
        let socket = UnixStream::connect("/run/nri/nri.sock").unwrap();
        let mut link = Ttrpc::new(socket.try_clone().unwrap());
        let register =
            RegisterPluginRequest { plugin_name: "rival".into(), plugin_idx: index.into() };
        link.request(TO_RUNTIME, "RegisterPlugin", &register);
        let linux =
            Some(LinuxContainerAdjustment { resources: Some(resources), oom_score_adj: None });
        let adjust = Some(ContainerAdjustment { linux, ..Default::default() });
        let mut answer_one = move || {
            let (_, call, body) =
                std::iter::from_fn(|| link.receive()).find(|(stream, ..)| *stream == TO_PLUGIN)?;
            let Request { method, payload, .. } = Request::decode(&body[..]).unwrap();
            let is_ours =
                || ContainerRequest::decode(&payload[..]).unwrap().pod.unwrap().name == pod;
            let reply = match method.as_str() {
                "Configure" => ConfigureResponse { events: CREATE_CONTAINER }.encode_to_vec(),
                "CreateContainer" if is_ours() => {
                    CreateContainerResponse { adjust: adjust.clone(), update: Vec::new() }
                        .encode_to_vec()
                }
                _ => Vec::new(),
            };
            link.respond(TO_PLUGIN, call, reply);
            Some(method)
        };
        while answer_one().unwrap() != "Synchronize" {}
        thread::spawn(move || while answer_one().is_some() {});
        Self(socket)
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        self.0.shutdown(Shutdown::Both).unwrap();
    }
}
