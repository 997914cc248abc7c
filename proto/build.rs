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
    let descriptors = PathBuf::from(std::env::var("OUT_DIR")?).join("descriptors.bin");
    std::fs::write(descriptors, compiler.encode_file_descriptor_set())?;
    // Sorted maps give equal objects equal bytes.
    Ok(tonic_prost_build::configure().btree_map(".").compile_fds(compiler.file_descriptor_set())?)
}
