//! Compiles the `.proto` files.

use std::error::Error;
use std::path::PathBuf;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=bulkhead");
    let mut compiler = protox::Compiler::new(["."])?;
    compiler
        .include_source_info(true)
        .include_imports(true)
        .open_file("bulkhead/v1alpha1/api.proto")?;
    // Encoded by the compiler, since the decoded form has no place for our options.
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;
    // Sorted maps give equal objects equal bytes.
    let messages_and_client = tonic_prost_build::configure().btree_map(".").build_server(false);
    messages_and_client.compile_fds(compiler.file_descriptor_set())?;

    std::fs::create_dir_all(out.join("server"))?;
    let server = tonic_prost_build::configure()
        .build_client(false)
        .out_dir(out.join("server"))
        .extern_path(".bulkhead.v1alpha1", "crate")
        .extern_path(".bulkhead.v1alpha1.ListResponse", "crate::EncodedPage");
    Ok(server.compile_fds(compiler.file_descriptor_set())?)
}
