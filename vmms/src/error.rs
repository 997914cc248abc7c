//! Why a sealed component could not be run.

use std::io;

use bulkhead_host::ipc::IpcError;

/// A failure to boot or to start a sealed component.
#[derive(Debug, thiserror::Error)]
pub enum VmmError {
    #[error(
        "no usable /dev/kvm ({0}); use --isolation process to run the component in a confined process instead"
    )]
    NoKvm(io::Error),
    #[error("KVM refused to {0}")]
    Kvm(&'static str, #[source] kvm_ioctls::Error),
    #[error("the launcher of component processes failed")]
    Launcher(#[from] IpcError),
    #[error("the image did not boot: {0}")]
    Boot(String),
    #[error("the snapshot is damaged")]
    DamagedSnapshot,
    #[error("the vCPU thread has ended")]
    VcpuGone,
    #[error(transparent)]
    Io(#[from] io::Error),
}
