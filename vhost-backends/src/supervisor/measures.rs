//! Reading the shared state for a scrape.

use bulkhead_recovery::Cause;

use super::backend::SupervisedBackend;
use super::net::SupervisedSwitch;
use super::ports::{OpenPort, PortManager};
use crate::shared::control::{Measures, PortTraffic, RecoveryCount};
use crate::shared::handles::Role;

pub fn measures(
    backend: &SupervisedBackend,
    ports: &PortManager,
    switch: Option<&SupervisedSwitch>,
) -> Measures {
    let measured = &backend.shared.recoveries;
    let mut recoveries = Vec::new();
    for (cause, steps) in (0..)
        .zip(&measured.counts)
        .filter_map(|(number, steps)| Some((Cause::from_repr(number)?, steps)))
    {
        // Report each cause's usual step even with a count of zero, since Prometheus sees no increase in a series
        // that begins at one.
        let usual = u8::from(!cause.replaces_tender());
        let counts = (0..).zip(steps).filter(|(step, count)| count.is_set() || *step == usual);
        recoveries.extend(counts.map(|(step, count)| RecoveryCount {
            cause,
            step: (step > 0).then_some(step),
            count: count.get(),
        }));
    }
    let traffic = |port: &OpenPort| {
        let shared = Some(&backend.shared.ports[usize::from(port.entry.number)])
            .filter(|shared| shared.id.get() == port.entry.id)?;
        Some(PortTraffic {
            name: port.config.name.clone(),
            latency: shared.measures.latency.read(),
            bytes_from_tenant: shared.measures.readable_bytes.get(),
            bytes_to_tenant: shared.measures.written_bytes.get().wrapping_add(
                switch
                    .and_then(|switch| switch.port(&port.entry))
                    .map_or(0, |port| port.received.bytes.get()),
            ),
        })
    };
    let (cpu, resident_bytes) =
        backend.handles.roles.holder(Role::Tender).map(|tender| tender.usage()).unwrap_or_default();
    Measures {
        recoveries,
        detection: measured.detection.read(),
        restore: measured.restore.read(),
        stall: measured.stall.read(),
        ports: ports.filter_map(traffic),
        resident_bytes,
        cpu_micros: cpu.as_micros() as u64,
        snapshot_bytes: backend.shared.snapshot_bytes.get(),
    }
}
