//! The descriptors that a supervisor opens once, and gives to each tender and to its deputy.

use std::io;
use std::ops::Deref;

use bulkhead_host::ipc::Fd;
use bulkhead_host::ipc::fd_slot::FdSlotReader;
use serde::{Deserialize, Serialize};

use crate::domain::DomainHandles;
use crate::services::blk::DiskImage;
use crate::services::fs::SharedDirectory;
use crate::services::net::SharedSwitch;
use crate::shared::config::BackendConfig;
use crate::shared::handles::CommonHandles;

/// What every backend has, and what its own service has besides.
#[derive(Clone, Serialize, Deserialize)]
pub struct BackendHandles {
    common: CommonHandles,
    pub disk: Option<DiskImage>,
    pub share: Option<SharedDirectory>,
    /// The file of a [`SharedSwitch`].
    pub switch: Option<Fd>,
    pub domain: Option<DomainHandles>,
}

impl BackendHandles {
    pub fn new(
        config: BackendConfig,
        disk: Option<DiskImage>,
        share: Option<SharedDirectory>,
        port_table: FdSlotReader,
    ) -> io::Result<Self> {
        let switch = config.service.is_switch().then(|| SharedSwitch::create("bulkhead-switch"));
        Ok(Self {
            disk,
            share,
            switch: switch.transpose()?.map(|state| state.file().clone()),
            domain: config.domain.as_ref().map(|_| DomainHandles::new()).transpose()?,
            common: CommonHandles::new(config, port_table)?,
        })
    }
}

impl Deref for BackendHandles {
    type Target = CommonHandles;

    fn deref(&self) -> &CommonHandles {
        &self.common
    }
}
