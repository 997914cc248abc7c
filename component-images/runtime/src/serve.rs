//! The component's event loop.

use core::hint::spin_loop;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::fence;

use bulkhead_abi::entry::Signal;
use bulkhead_abi::{Command, Consumer, Event, Producer, Window};

use crate::Service;
use crate::chaos::Saboteur;
use crate::image::{cycles, heap_used, signal};

pub fn serve(service: &mut dyn Service, window: &Window) -> ! {
    let (mut events, mut commands) = (Consumer::default(), Producer::default());
    let mut saboteur = Saboteur::default();
    loop {
        while let Some(entry) = events.pop(&window.events).expect("the event ring is sound") {
            let command = match Event::decode(entry).expect("the event is known") {
                Event::Configure(settings) => {
                    service.configure(settings);
                    continue;
                }
                Event::Chaos(fault, seed) => {
                    saboteur.arm(fault, seed, service);
                    continue;
                }
                Event::Request(_) | Event::Outcome(..) | Event::Probe(_)
                    if saboteur.swallows_event() =>
                {
                    continue;
                }
                Event::Request(request) => service.request(&request),
                Event::Outcome(call, result) => service.outcome(call, result),
                Event::Probe(number) => Command::alive(number),
            };
            commands.push(&window.commands, command.encode()).expect("the command ring has room");
            // Under load the ring may never be empty.
            window.heap_used.store(heap_used(), Relaxed);
        }
        fence(SeqCst);
        if window.tender_asleep.load(Relaxed) != 0 {
            window.tender_asleep.store(0, Relaxed);
            signal(Signal::Doorbell);
        }
        await_event(&events, window);
    }
}

fn await_event(events: &Consumer, window: &Window) {
    let start = cycles();
    while events.is_empty(&window.events) {
        if cycles().wrapping_sub(start) < u64::from(window.poll_cycles.load(Relaxed)) {
            spin_loop();
            continue;
        }
        window.component_asleep.store(1, Relaxed);
        fence(SeqCst);
        if events.is_empty(&window.events) {
            signal(Signal::Sleep);
        }
        window.component_asleep.store(0, Relaxed);
    }
}
