//! The disk from which cloud-init's NoCloud source reads a machine's settings.

use std::io::{self, Cursor, Write};

use bulkhead_proto::{CloudInit, Metadata};
use fatfs::{FileSystem, FormatVolumeOptions, FsOptions, format_volume};
use prost::Message;
use sha2::{Digest, Sha256};

const SEED_BYTES: usize = 1 << 20;

pub fn seed(machine: &Metadata, settings: &CloudInit) -> io::Result<Vec<u8>> {
    let identity = format!("{}/{}/{}", machine.namespace, machine.name, machine.created_version);
    let instance =
        Sha256::new().chain_update(identity).chain_update(settings.encode_to_vec()).finalize();
    // Write the YAML as JSON, which is valid YAML and quotes a user's text safely.
    let meta_data = serde_json::json!({
        "instance-id": format!("{instance:.16x}"),
        "local-hostname": machine.name,
        "public-keys": settings.ssh_authorized_keys,
    })
    .to_string();
    let mut disk = Cursor::new(vec![0; SEED_BYTES]);
    format_volume(&mut disk, FormatVolumeOptions::new().volume_label(*b"CIDATA     "))?;
    let filesystem = FileSystem::new(&mut disk, FsOptions::new())?;
    let network =
        Some(("network-config", &settings.network_config)).filter(|(_, text)| !text.is_empty());
    for (name, text) in
        [("meta-data", &meta_data), ("user-data", &settings.user_data)].into_iter().chain(network)
    {
        filesystem.root_dir().create_file(name)?.write_all(text.as_bytes())?;
    }
    filesystem.unmount()?;
    Ok(disk.into_inner())
}
