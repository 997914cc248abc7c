//! A compromised file service. A request's bytes are its order, and the outcome is its reply.
#![no_std]
#![no_main]

extern crate alloc;

use alloc::vec::Vec;

use bulkhead_abi::fs::{Order, Outcome, encode, load_bytes};
use bulkhead_abi::{Call, Command, HostError, Op, Request, Settings, Window};
use bulkhead_runtime::Service;
use bulkhead_runtime::image::window;

bulkhead_runtime::component_image!(
    bulkhead_abi::fs::SERVICE,
    Puppet(window().expect("the image was entered"))
);

struct Puppet(&'static Window);

fn order(request: u64) -> Command {
    Command { call: Call { op: Op::Order as u8, request, ..Call::default() }, ..Command::default() }
}

impl Service for Puppet {
    fn configure(&mut self, _: Settings) {}

    fn request(&mut self, request: &Request) -> Command {
        let mailbox = self.0.mailbox(request.id);
        mailbox.message.write_bytes(&load_bytes(&mailbox.request, request.readable as usize));
        order(request.id)
    }

    /// It keeps every handle that it is given.
    fn outcome(&mut self, call: Call, _: Result<(), HostError>) -> Command {
        use bulkhead_abi::fs::Answer::{Node, Opened};
        let message = &self.0.mailbox(call.request).message;
        let outcome: Outcome = message.read().expect("the tender wrote an outcome");
        let counts = match &outcome {
            Ok(Node(node)) => [(node.handle, 1)].into(),
            Ok(Opened(file)) => [(*file, 1)].into(),
            _ => Vec::new(),
        };
        let reply = encode(&outcome);
        message.write(&Order::Complete { written: reply.len() as u32, reply, counts });
        order(call.request)
    }
}
