//! Where a microVM's guest runs: inline, on the thread that has work for it, or on a thread of its own where it can poll.
//!
//! Before Linux 6.13, KVM waits for an RCU grace period whenever a vCPU changes threads. So each of the two threads has a
//! vCPU, of which only one is in use. The guest changes over while it sleeps, by entering the image again.

use std::rc::Rc;
use std::sync::Arc;
use std::thread;

use bulkhead_abi::entry::Phase;
use bulkhead_host::clock::CpuClock;

use super::preemption::{self, Preemption};
use super::thread::{STACK_BYTES, VcpuThread};
use super::vcpu::{Pause, Vcpu};
use super::vm::SealedVm;
use crate::executor::Executor;
use crate::{Exit, VmmError};

const INLINE_VCPU: u64 = 0;
const THREADS_VCPU: u64 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum GuestState {
    Stopped,
    /// The next inline run enters the image.
    Entering(Phase),
    Woken,
    /// A timer has ended the last inline run.
    Preempted,
    Asleep,
    OnThread,
    /// The exit has not been reported yet.
    Exited(Exit),
}

/// The [`Executor`] of a microVM.
pub struct MicroVm {
    /// The vCPU for inline runs, which also keeps the VM. Only `drop` takes it.
    vcpu: Option<Vcpu>,
    preemption: Rc<Preemption>,
    clock: CpuClock,
    first_phase: Phase,
    state: GuestState,
    /// The guest was woken while it was preempted, perhaps after it had decided to sleep. So its next sleep ends at once.
    is_wake_pending: bool,
    /// Started when it is first wanted.
    thread: Option<VcpuThread>,
    wants_thread: bool,
}

impl MicroVm {
    /// The calling thread must be the one that `preemption` is for.
    pub fn new(vm: SealedVm, phase: Phase, preemption: Rc<Preemption>) -> Result<Self, VmmError> {
        let vcpu = Vcpu::new(&Arc::new(vm), INLINE_VCPU)?;
        vcpu.leave_only_for(preemption::SIGNAL)?;
        Ok(Self {
            vcpu: Some(vcpu),
            preemption,
            clock: CpuClock::of_thread(rustix::thread::gettid().as_raw_pid()),
            first_phase: phase,
            state: GuestState::Stopped,
            is_wake_pending: false,
            thread: None,
            wants_thread: false,
        })
    }

    fn vm(&self) -> &Arc<SealedVm> {
        &self.vcpu.as_ref().expect("only `drop` takes it").vm
    }

    fn running_thread(&self) -> Option<&VcpuThread> {
        self.thread.as_ref().filter(|_| self.state == GuestState::OnThread)
    }

    /// Takes the guest back if its thread has ended its run.
    fn collect(&mut self) {
        self.state = match self.running_thread().and_then(VcpuThread::last_pause) {
            None => return,
            Some(Pause::Exit(exit)) => GuestState::Exited(exit),
            Some(Pause::Sleep | Pause::Interrupted) => GuestState::Entering(Phase::Resume),
        };
    }

    /// Moves a sleeping guest to its thread. If that cannot be started, the guest goes on inline.
    fn move_to_thread(&mut self) {
        if self.thread.is_none() {
            self.thread = Vcpu::new(self.vm(), THREADS_VCPU).and_then(VcpuThread::spawn).ok();
        }
        match &self.thread {
            Some(thread) => {
                thread.resume_guest();
                self.state = GuestState::OnThread;
            }
            None => self.wants_thread = false,
        }
    }

    fn run_guest(&mut self) -> Pause {
        let vcpu = self.vcpu.as_mut().expect("only `drop` takes it");
        let pause = match self.state {
            GuestState::Preempted => Pause::Interrupted,
            GuestState::Entering(phase) => vcpu.enter(phase),
            _ => vcpu.run(),
        };
        // The tick may have come before the guest began, so it gets one more time slice.
        match pause {
            Pause::Interrupted => self.preemption.time_slice(|| vcpu.run()),
            _ => pause,
        }
    }
}

impl Executor for MicroVm {
    fn start(&mut self) -> Result<(), VmmError> {
        self.vm().revert_memory()?;
        self.state = GuestState::Entering(self.first_phase);
        Ok(())
    }

    fn stop(&mut self) {
        if let Some(thread) = self.running_thread() {
            thread.stop();
        }
        self.state = GuestState::Stopped;
    }

    fn wake(&mut self) {
        if let Some(thread) = self.running_thread() {
            thread.wake();
        } else if self.state == GuestState::Asleep {
            self.state = GuestState::Woken;
        } else if self.state == GuestState::Preempted {
            self.is_wake_pending = true;
        }
    }

    fn can_run_inline(&self) -> bool {
        true
    }

    fn awaits_inline_run(&mut self) -> bool {
        if self.running_thread().is_some_and(VcpuThread::is_recalled) {
            self.collect();
        }
        matches!(self.state, GuestState::Entering(_) | GuestState::Woken | GuestState::Preempted)
    }

    fn run_inline(&mut self) {
        if !self.awaits_inline_run() {
            return;
        }
        self.state = match self.run_guest() {
            Pause::Sleep if std::mem::take(&mut self.is_wake_pending) => GuestState::Woken,
            Pause::Sleep => GuestState::Asleep,
            Pause::Interrupted => GuestState::Preempted,
            Pause::Exit(exit) => GuestState::Exited(exit),
        };
        if self.state != GuestState::Asleep {
            self.vm().ring_doorbell();
        } else if self.wants_thread {
            self.move_to_thread();
        }
    }

    fn use_thread(&mut self, is_wanted: bool) {
        self.wants_thread = is_wanted;
        if let Some(thread) = self.running_thread().filter(|_| !is_wanted) {
            thread.recall();
        }
    }

    fn interrupt(&self) {
        if let Some(thread) = self.running_thread() {
            thread.interrupt();
        }
    }

    fn guest_exits(&self) -> Option<u64> {
        Some(self.vm().guest_exits())
    }

    fn exit(&mut self) -> Option<Exit> {
        self.collect();
        let GuestState::Exited(exit) = self.state else { return None };
        self.state = GuestState::Stopped;
        Some(exit)
    }

    fn cpu_clock(&self) -> Option<CpuClock> {
        Some(self.running_thread().map_or(self.clock, |thread| thread.clock))
    }

    fn pid(&self) -> Option<i32> {
        None
    }
}

impl Drop for MicroVm {
    /// KVM takes milliseconds to destroy a VM, so another thread closes it.
    fn drop(&mut self) {
        self.stop();
        // This wipes any keys from the stack.
        let _ = self.vm().revert_memory();
        let vcpu = self.vcpu.take();
        let _ = thread::Builder::new().stack_size(STACK_BYTES).spawn(move || drop(vcpu));
    }
}
