//! A compromised switch. A frame whose first payload byte is `n` below `SWITCH_ATTACKS` triggers attack `n`. Other
//! frames are served normally.
#![no_std]
#![no_main]

use core::sync::atomic::Ordering::Relaxed;

use bulkhead_abi::net::{Forward, NetPage, OP_FORWARD, RECORDS_PER_PORT, RecordKey};
use bulkhead_abi::{Call, Command, HostError, MAX_PORTS, Request, Settings};
use bulkhead_net::Switch;
use bulkhead_runtime::Service;

bulkhead_runtime::component_image!(NetPage, |page| Unruly(Switch::new(page), page));

struct Unruly(Switch, &'static NetPage);

impl Service for Unruly {
    fn configure(&mut self, _: Settings) {}

    fn request(&mut self, request: &Request) -> Command {
        let mut forward = Forward::from(self.0.request(request));
        let window = self.1;
        let rewrite = |forward: &mut Forward, first_len, rewritten| {
            window.scratch_out[0].store(first_len, Relaxed);
            (forward.needs, forward.rewritten) = (Forward::ONLY_REWRITTEN, rewritten);
        };
        match request.head[26] {
            0 => forward.to = MAX_PORTS as u16,
            1 => forward.request ^= 1 << 20,
            2 => forward.op = OP_FORWARD + 1,
            3 => forward.discard = 200,
            4 => (forward.records, forward.written.port) = (1, MAX_PORTS as u16),
            5 => {
                (forward.records, forward.cancelled) =
                    (9, RecordKey { port: 0, index: RECORDS_PER_PORT as u16 })
            }
            6 => rewrite(&mut forward, 64, u32::MAX),
            7 => rewrite(&mut forward, u64::MAX, 4096),
            8 => rewrite(&mut forward, 4096, 4096),
            9 => rewrite(&mut forward, 0, 128 << 10),
            10 => {
                let words =
                    window.ports.iter().flat_map(|page| page.settings.iter().chain(&page.records));
                words.for_each(|word| word.store(u64::MAX, Relaxed));
                window.port_limit.store(u32::MAX, Relaxed);
                panic!("scribbled");
            }
            _ => {}
        }
        forward.into()
    }

    fn outcome(&mut self, call: Call, result: Result<(), HostError>) -> Command {
        self.0.outcome(call, result)
    }
}
