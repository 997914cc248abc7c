//! A tender's ports, kept in line with the port table.

mod forwarding;
mod link;
mod pace;

use std::io;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use bulkhead_abi::{MAX_IN_FLIGHT, MAX_PORTS, Window};
use bulkhead_host::ipc::fd_slot::FdSlotReader;
use bulkhead_host::ipc::signaller::Signaller;
use bulkhead_host::tap::{LastRead, Writer};
use bulkhead_recovery::takeover::Fenced;

use self::link::Endpoint;
pub use self::link::Link;
use crate::services::net::{Backlog, Tap};
use crate::shared::port_table::{Entry, PortHandles, PortTable};
use crate::shared::state::{PortStateRef, SharedState};
use crate::vhost_user::poller::Poller;
use crate::vhost_user::{Device, PortError, SocketPort};

/// What the ports need of the kernel. It is made before the tender is confined.
pub struct Tools {
    signaller: Rc<Signaller>,
    has_several_tenants: bool,
    /// A switch's.
    for_taps: Option<(LastRead, Rc<Writer>)>,
}

impl Tools {
    pub fn for_one_tenant() -> io::Result<Self> {
        Ok(Self {
            signaller: Rc::new(Signaller::new()?),
            has_several_tenants: false,
            for_taps: None,
        })
    }

    pub fn for_several_tenants() -> io::Result<Self> {
        Ok(Self { has_several_tenants: true, ..Self::for_one_tenant()? })
    }

    pub fn for_switch() -> io::Result<Self> {
        let for_taps = Some((LastRead::new()?, Rc::new(Writer::new()?)));
        Ok(Self { for_taps, ..Self::for_several_tenants()? })
    }

    fn is_for_switch(&self) -> bool {
        self.for_taps.is_some()
    }
}

pub struct Links {
    device: Rc<Device>,
    tools: Tools,
    shared: Rc<SharedState>,
    poller: Poller,
    port_table: FdSlotReader,
    /// The version of the port table that is in force.
    version: u64,
    fenced: Option<Fenced>,
    /// By number.
    links: Vec<Option<Link>>,
    pub has_taps: bool,
}

impl Links {
    pub fn new(
        device: Rc<Device>,
        tools: Tools,
        port_table: FdSlotReader,
        shared: Rc<SharedState>,
        poller: Poller,
    ) -> Self {
        Self {
            device,
            tools,
            shared,
            poller,
            port_table,
            version: 0,
            fenced: None,
            links: Vec::new(),
            has_taps: false,
        }
    }

    /// No port has this number or a higher one.
    pub fn limit(&self) -> u16 {
        self.links.len() as u16
    }

    pub fn get(&mut self, number: u16) -> Option<&mut Link> {
        self.links.get_mut(usize::from(number))?.as_mut()
    }

    pub fn iter(&mut self) -> impl Iterator<Item = &mut Link> {
        self.links.iter_mut().flatten()
    }

    pub fn inherited(&mut self) -> usize {
        self.iter().map(Link::inherited).sum()
    }

    /// The requests that a port may have in flight, when all of them have so many. Among several that is
    /// half of the free slots, so busy ports share them and some are always left.
    pub fn quota(&self, in_flight: usize) -> usize {
        if self.tools.has_several_tenants {
            (MAX_IN_FLIGHT - in_flight).div_ceil(2)
        } else {
            MAX_IN_FLIGHT
        }
    }

    pub fn is_behind(&self) -> bool {
        self.version < self.shared.port_table_posted.get()
    }

    /// Takes the next step towards the port table. Only the elected tender may.
    pub fn follow_port_table(&mut self) -> Result<(), PortError> {
        // It cannot be read at the moment at which it is replaced.
        let Ok(PortTable { version, entries }) = self.port_table.read() else { return Ok(()) };
        for place in &mut self.links {
            if let Some(link) = place
                && entries.iter().all(|entry| entry.id != link.id)
            {
                link.leave()?;
                place.take_if(|link| link.in_flight == 0);
            }
        }
        for entry in entries.iter().filter(|entry| usize::from(entry.number) < MAX_PORTS) {
            let number = usize::from(entry.number);
            self.links.resize_with(self.links.len().max(number + 1), || None);
            match &mut self.links[number] {
                Some(link) if link.id == entry.id => link.set_up(entry.settings),
                Some(_) => {}
                None => self.links[number] = Some(self.adopt(entry)?),
            }
        }
        self.has_taps = self.links.iter().flatten().any(Link::is_tap);
        if self.iter().all(|link| !link.is_leaving) {
            self.version = version;
        }
        Ok(())
    }

    /// Call it once the component can see the ports as they are.
    pub fn acknowledge_port_table(&self) {
        if self.shared.port_table_followed.get() != self.version {
            self.shared.port_table_followed.set(self.version);
            self.shared.announce();
        }
    }

    fn adopt(&mut self, entry: &Entry) -> Result<Link, PortError> {
        let state = PortStateRef { shared: Rc::clone(&self.shared), number: entry.number };
        state.claim(entry.id);
        let endpoint = match (entry.handles.read()?, &mut self.tools.for_taps) {
            (PortHandles::Socket { listener, connection, identity, backlog }, _) => {
                let device = Rc::new(Device { identity, ..Device::clone(&self.device) });
                let mut port = SocketPort::new(
                    device,
                    &listener,
                    connection,
                    state.clone(),
                    self.poller.clone(),
                    Some(Rc::clone(&self.tools.signaller)),
                )?;
                port.adopt()?;
                self.fenced.map(|fenced| port.pass_fence(fenced)).transpose()?;
                Endpoint::Socket(Box::new(port), backlog.map(Backlog::open).transpose()?)
            }
            (PortHandles::Tap { device, memory }, Some((last_read, writer))) => {
                let (state, writer) = (state.clone(), Rc::clone(writer));
                Endpoint::Tap(Tap::adopt(&device, memory, state, &self.poller, last_read, writer)?)
            }
            (PortHandles::Tap { .. }, None) => {
                return Err(io::Error::other("only a switch has taps").into());
            }
        };
        Ok(Link::new(entry, state, endpoint, self.tools.is_for_switch()))
    }

    /// Only its config space may differ.
    pub fn change_device(&mut self, device: Device, tells_frontends: bool) {
        for port in self.iter().filter_map(Link::port) {
            port.change_config(&device.config_space, tells_frontends);
        }
        self.device = Rc::new(device);
    }

    pub fn pass_fence(&mut self, fenced: Fenced) -> Result<(), PortError> {
        self.fenced = Some(fenced);
        self.iter().filter_map(Link::port).try_for_each(|port| port.pass_fence(fenced))?;
        if self.tools.is_for_switch() {
            bulkhead_recovery::forwarding::resume(&**Rc::clone(&self.shared), self);
        }
        Ok(())
    }

    /// Copies every port's settings and records to where the component reads them.
    pub fn show_in(&self, window: &Window) {
        if !self.tools.is_for_switch() {
            return;
        }
        for (page, link) in window.ports.iter().zip(&self.links) {
            for (index, word) in page.settings.iter().enumerate() {
                word.store(link.as_ref().map_or(0, |link| link.settings[index]), Relaxed);
            }
            for (index, word) in page.records.iter().enumerate() {
                word.store(
                    link.as_ref().map_or(0, |link| link.state.journal[index].get()),
                    Relaxed,
                );
            }
        }
        window.port_limit.store(self.limit().into(), Relaxed);
        window.port_changes.fetch_add(1, Relaxed);
    }
}
