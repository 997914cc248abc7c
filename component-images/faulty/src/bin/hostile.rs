//! A compromised disk service. A request for sector `n` below `ATTACKS` triggers attack `n`. A request for any higher
//! odd sector fills the window with random bytes, seeded by that sector. Other requests are served normally.
#![no_std]
#![no_main]
#![allow(unsafe_code)]

use core::arch::asm;
use core::hint::black_box;

use bulkhead_abi::blk::{DiskPage, Op};
use bulkhead_abi::entry::Signal;
use bulkhead_abi::{Command, Request, Window};
use bulkhead_faulty::{ATTACKS, Faulty};
use bulkhead_runtime::image::{signal, window};

bulkhead_runtime::component_image!(DiskPage, |_| Faulty::new(attack));

fn attack(request: &Request, command: &mut Command) {
    let Command { call, reply } = command;
    let window = core::ptr::from_ref(window().expect("the image was entered")).cast_mut().cast();
    match call.offset / 512 {
        0 => call.len = request.writable + 512,
        1 => call.start = u32::MAX - 8,
        2 => reply.at = request.writable,
        3 => reply.len = 200,
        4 => reply.written = u32::MAX,
        5 => call.request ^= 1 << 20,
        6 => call.request += 1,
        7 => call.resource = 1,
        8 => call.offset = u64::MAX - 511,
        9 => (call.op, call.offset) = (Op::Fill as u8, 1 << 40),
        // The payload of a read is not the component's to read.
        10 => call.op = Op::Write as u8,
        11 => call.op = 0xee,
        12 => loop {
            signal(Signal::Doorbell);
        },
        13 => loop {
            signal(Signal::Sleep);
        },
        14 => {
            overflow_stack(1);
        }
        sector @ 15..ATTACKS => escape(sector, window),
        sector if sector % 2 == 1 => scribble(sector, window),
        _ => {}
    }
}

fn overflow_stack(depth: u64) -> u64 {
    let frame = black_box([depth; 64]);
    if frame[0] == 0 { 0 } else { overflow_stack(depth + 1) + black_box(frame)[1] }
}

/// Does something that the sandbox must stop by ending the generation. If this returns, the request succeeds.
fn escape(attack: u64, window: *mut Window<DiskPage>) {
    // SAFETY: not sound, on purpose: the sandbox must stop each of them.
    unsafe {
        match attack {
            // `getpid`
            15 => asm!("syscall", inout("rax") 39 => _, out("rcx") _, out("r11") _),
            16 => (scribble as *mut u8).write_volatile(0x55),
            17 => _ = window.add(1).cast::<u8>().read_volatile(),
            18 => {
                const RET: u8 = 0xc3;
                let code = window.add(1).cast::<u8>().sub(1);
                code.write_volatile(RET);
                asm!("call {}", in(reg) code);
            }
            _ => asm!("mov {}, cr3", out(reg) _),
        }
    }
}

fn scribble(mut seed: u64, window: *mut Window<DiskPage>) {
    for index in 0..size_of::<Window<DiskPage>>() / 8 {
        seed = seed.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        // Small values make plausible ring positions.
        let value = if seed >> 63 == 0 { seed } else { seed >> 54 & 0x1ff };
        // SAFETY: the word lies inside the window, which holds only atomics.
        unsafe { window.cast::<u64>().add(index).write_volatile(value) };
    }
}
