//! Compiles the `.proto` files with protox, so that no `protoc` is needed.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

const FILES: [&str; 2] = ["runtime/v1alpha1/api.proto", "cgwarden/v1/admin.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for (file, name) in FILES.into_iter().zip(["hooks", "admin"]) {
        println!("cargo::rerun-if-changed={file}");
        let descriptors = protox::compile([file], ["."])?;
        fs::write(out.join(name), descriptors.encode_to_vec())?;
        tonic_prost_build::configure()
            .btree_map(".")
            .message_attribute(".cgwarden.v1", "#[derive(serde::Serialize)]")
            .compile_fds(descriptors)?;
    }
    Ok(())
}
