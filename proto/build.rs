//! Compiles the `.proto` files with protox, so that no `protoc` is needed.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const HOOKS: &str = "runtime/v1alpha1/api.proto";
const ADMIN: &str = "cgwarden/v1/admin.proto";
const FILES: [&str; 4] = [HOOKS, ADMIN, "runtime/v1/api.proto", "nri/api.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for file in FILES {
        println!("cargo::rerun-if-changed={file}");
    }
    for (file, name) in [(HOOKS, "hooks"), (ADMIN, "admin")] {
        fs::write(out.join(name), protox::compile([file], ["."])?.encode_to_vec())?;
    }
    let from_json = "#[derive(serde::Deserialize)] #[serde(default)]";
    tonic_prost_build::configure()
        .btree_map(".")
        .message_attribute(".cgwarden.v1", "#[derive(serde::Serialize)]")
        .message_attribute(".runtime.v1alpha1.LinuxContainerResources", from_json)
        .message_attribute(".runtime.v1alpha1.HugepageLimit", from_json)
        .compile_fds(protox::compile(FILES, ["."])?)?;
    Ok(())
}
