//! What an image job's process is told when it starts.

use std::time::Duration;

use bulkhead_abi::blk::ImageJobKind;
use bulkhead_host::ipc::Fd;
use bulkhead_host::sandbox::confine::{Confinement, Reservation};
use bulkhead_vmms::Isolation;
use serde::{Deserialize, Serialize};

use crate::services::blk::image::DiskImage;
use crate::shared::config::DiskConfig;

/// The arguments on which the program must call [`run`].
pub const ARGS: [&str; 2] = ["internal", "image-job"];
/// Of processor time: to derive a key, and for the whole of an image job that does not read the data.
pub const STEP_LIMIT: Duration = Duration::from_secs(60);

/// What it finds goes to the image's shared state.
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
    /// Keeps the image job's user from others. It is not sent, since a confined process must not hold it.
    #[serde(skip)]
    pub user: Option<Reservation>,
}

/// The file of a [`Secret`], which the image job reads straight into its window.
#[derive(Serialize, Deserialize)]
pub struct Passphrase {
    pub file: Fd,
    pub bytes: usize,
}
