//! The vCPU thread. It resets its VM as soon as a generation ends, while the I/O thread waits for that generation's
//! host calls.

use std::ffi::c_void;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bulkhead_host::clock::CpuClock;
use bulkhead_host::ipc::Fd;
use bulkhead_host::sched::affinity::{self, CpuChoice};
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use super::vm::{Pause, SealedVm};
use crate::executor::Executor;
use crate::{Exit, VmmError};

/// How often `stop` signals the vCPU thread again, since a signal that lands just before it enters the guest is lost.
const INTERRUPT_INTERVAL: Duration = Duration::from_micros(500);
const STACK_BYTES: usize = 256 << 10;

pub fn install_interrupt_handler() -> io::Result<()> {
    extern "C" fn leave_guest(_: i32, _: *mut libc::siginfo_t, _: *mut c_void) {}
    Ok(register_signal_handler(SIGRTMIN(), leave_guest)?)
}

/// The handle of the thread that runs a microVM.
pub struct VcpuThread {
    thread: JoinHandle<()>,
    clock: CpuClock,
    starts: Sender<()>,
    /// Receives one exit for each start.
    exits: Receiver<Exit>,
    stopping: Arc<AtomicBool>,
    guest_exits: Arc<AtomicU64>,
    running: bool,
}

impl VcpuThread {
    /// Starts the thread. It ends when this handle is dropped, and then destroys the VM without holding up the caller.
    pub fn spawn(mut machine: SealedVm, doorbell: Fd) -> Result<Self, VmmError> {
        machine.reset()?;
        let (starts, start_orders) = mpsc::channel();
        let (exit_reports, exits) = mpsc::channel();
        let (tid_report, tid) = mpsc::channel();
        let stopping = Arc::new(AtomicBool::new(false));
        let stop_order = Arc::clone(&stopping);
        let guest_exits = Arc::<AtomicU64>::default();
        let counted = Arc::clone(&guest_exits);
        let thread = thread::Builder::new().name("vcpu".into()).stack_size(STACK_BYTES).spawn(
            move || {
                let _ = tid_report.send(rustix::thread::gettid());
                for () in start_orders {
                    let _ = exit_reports.send(run(&mut machine, &stop_order, &counted));
                    let _ = rustix::io::write(&doorbell, &1u64.to_ne_bytes());
                    if machine.reset().is_err() {
                        break;
                    }
                }
            },
        )?;
        let clock = CpuClock::of_thread(tid.recv().map_err(|_| VmmError::VcpuGone)?.as_raw_pid());
        Ok(Self { thread, clock, starts, exits, stopping, guest_exits, running: false })
    }
}

fn run(machine: &mut SealedVm, stop_order: &AtomicBool, guest_exits: &AtomicU64) -> Exit {
    while !stop_order.load(SeqCst) {
        affinity::follow(CpuChoice::Reserved);
        let pause = machine.run();
        guest_exits.fetch_add(1, SeqCst);
        match pause {
            Pause::Interrupted => {}
            Pause::Sleep => thread::park(),
            Pause::Exit(exit) => return exit,
        }
    }
    Exit::Killed
}

impl Executor for VcpuThread {
    fn start(&mut self) -> Result<(), VmmError> {
        self.stopping.store(false, SeqCst);
        self.starts.send(()).map_err(|_| VmmError::VcpuGone)?;
        self.running = true;
        Ok(())
    }

    fn stop(&mut self) {
        self.stopping.store(true, SeqCst);
        while self.running {
            self.wake();
            self.interrupt();
            self.running =
                self.exits.recv_timeout(INTERRUPT_INTERVAL) == Err(RecvTimeoutError::Timeout);
        }
    }

    fn wake(&self) {
        self.thread.thread().unpark();
    }

    fn interrupt(&self) {
        let _ = self.thread.kill(SIGRTMIN());
    }

    fn guest_exits(&self) -> Option<u64> {
        Some(self.guest_exits.load(SeqCst))
    }

    fn exit(&mut self) -> Option<Exit> {
        let exit = match self.exits.try_recv() {
            Ok(exit) => exit,
            Err(TryRecvError::Disconnected) if self.running => Exit::Killed,
            Err(_) => return None,
        };
        self.running = false;
        Some(exit)
    }

    fn cpu_clock(&self) -> Option<CpuClock> {
        Some(self.clock)
    }

    fn pid(&self) -> Option<i32> {
        None
    }
}

impl Drop for VcpuThread {
    fn drop(&mut self) {
        self.stop();
    }
}
