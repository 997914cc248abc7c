//! The errors of a domain's runner.

use std::io;
use std::path::PathBuf;

use bulkhead_host::ipc::IpcError;
use bulkhead_host::sandbox::confine::ConfineError;
use bulkhead_linux_abi::engine::Engine;
use bulkhead_linux_abi::window::Death;
use bulkhead_linux_init::InitError;
use bulkhead_vmms::domain::DomainError;

/// Why a domain could not start, or has ended.
#[derive(Debug, thiserror::Error)]
pub enum RunnerError {
    #[error("no image for {0} at {dir}; make one with `bulkhead image build {0}`", dir = .1.display())]
    NoImage(Engine, PathBuf, #[source] io::Error),
    #[error("{} is not on PATH; {}", .0.program(), .0.how_to_install())]
    NoDaemon(Engine),
    #[error("cannot connect to {}", .0.display())]
    Connect(PathBuf, #[source] io::Error),
    #[error("cannot use the directory {}", .0.display())]
    Directory(PathBuf, #[source] io::Error),
    /// The domain has died. The message is from its init, its kernel or its VMM.
    #[error("{1}")]
    Died(Death, String),
    #[error(transparent)]
    Init(#[from] InitError),
    #[error(transparent)]
    Vm(#[from] DomainError),
    #[error(transparent)]
    Confine(#[from] ConfineError),
    #[error(transparent)]
    Ipc(#[from] IpcError),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}
