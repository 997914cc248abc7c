//! What a tender may still ask of the kernel. It can open nothing, connect nowhere, start no
//! process, make no memory executable and signal only its own threads and component.

use bulkhead_host::confine::{ConfineError, Syscalls};
use libc::*;

const MEMORY: [i64; 6] =
    [SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_memfd_create, SYS_ftruncate];
const OPEN_FILES: [i64; 10] = [
    SYS_read,
    SYS_write,
    SYS_pread64,
    SYS_pwrite64,
    SYS_lseek,
    SYS_close,
    SYS_fstat,
    SYS_fstatfs,
    SYS_fdatasync,
    SYS_io_uring_enter,
];
const SOCKETS: [i64; 7] =
    [SYS_accept4, SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg, SYS_sendmsg, SYS_sendmmsg, SYS_shutdown];
const WAITING: [i64; 9] = [
    SYS_futex,
    SYS_sched_yield,
    SYS_epoll_ctl,
    SYS_epoll_pwait,
    SYS_epoll_pwait2,
    SYS_ppoll,
    SYS_eventfd2,
    SYS_clock_gettime,
    SYS_restart_syscall,
];
const THREADS: [i64; 12] = [
    SYS_rt_sigaction,
    SYS_rt_sigprocmask,
    SYS_rt_sigreturn,
    SYS_sigaltstack,
    SYS_set_robust_list,
    SYS_rseq,
    SYS_sched_getaffinity,
    SYS_getpid,
    SYS_gettid,
    SYS_getrandom,
    SYS_exit,
    SYS_exit_group,
];
const FCNTLS: [i32; 8] = [
    F_GETFD,
    F_DUPFD_CLOEXEC,
    F_ADD_SEALS,
    F_GET_SEALS,
    F_SETLK,
    F_SETLKW,
    F_OFD_GETLK,
    F_OFD_SETLK,
];

pub fn allowed() -> Result<Syscalls, ConfineError> {
    let groups: [&[i64]; 5] = [&MEMORY, &OPEN_FILES, &SOCKETS, &WAITING, &THREADS];
    Syscalls::default()
        .allow(&groups.concat())
        .allow_masked(SYS_mmap, 2, PROT_EXEC as u64, 0)?
        .allow_masked(SYS_mprotect, 2, PROT_EXEC as u64, 0)?
        .allow_masked(SYS_clone, 0, CLONE_THREAD as u64, CLONE_THREAD as u64)?
        .allow_with(SYS_tgkill, 0, &[std::process::id().into()])?
        .allow_with(SYS_prctl, 0, &[PR_SET_NAME as u64])?
        .allow_with(SYS_fcntl, 1, &FCNTLS.map(|command| command as u64))?
        .allow_with(SYS_ioctl, 1, &[FIONBIO, FIONREAD])
}
