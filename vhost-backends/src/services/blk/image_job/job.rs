//! What an image job's process is told when it starts.

use std::time::Duration;

use bulkhead_abi::blk::ImageJobKind;
use bulkhead_host::ipc::Fd;
use bulkhead_host::sandbox::confine::{Confinement, Reservation};
use bulkhead_vmms::Isolation;
use serde::{Deserialize, Serialize};

use crate::services::blk::image::DiskImage;
use crate::shared::config::DiskConfig;

/// The arguments on which the executable must call [`super::run`].
pub const ARGS: [&str; 2] = ["internal", "image-job"];
/// The most processor time for one step of the component, such as deriving a key. It also bounds the wait
/// for a killed job to exit.
pub const STEP_LIMIT: Duration = Duration::from_secs(60);

/// One job on an image. What the job finds is written to the image's shared state.
#[derive(Serialize, Deserialize)]
pub struct ImageJob {
    pub image: DiskImage,
    /// Its `bytes` is the size to grow to.
    pub config: DiskConfig,
    pub kind: ImageJobKind,
    pub isolation: Isolation,
    pub confinement: Confinement,
    /// For an export: each piece's offset and length, as native 64-bit words, and then its bytes.
    pub output: Option<Fd>,
    /// For a growth: the eventfd that wakes the tender.
    pub bell: Option<Fd>,
    /// Reserves the user that the job runs as. It is not sent, since a confined process must not hold it.
    #[serde(skip)]
    pub user: Option<Reservation>,
}

/// The file of a [`Secret`], which the image job reads straight into its window.
#[derive(Serialize, Deserialize)]
pub struct Passphrase {
    pub file: Fd,
    pub bytes: usize,
}
