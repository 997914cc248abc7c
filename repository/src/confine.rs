//! What a worker or a fetcher may still do, once it has opened its files and read its credentials.

use std::path::Path;

use bulkhead_host::sandbox::confine::{Account, Confinement, Reservation, Syscalls};
use libc::*;

use crate::error::Result;
use crate::location::Location;

const DNS_PORT: u16 = 53;
/// What the C library reads to look a name up.
const RESOLVER_FILES: [&str; 10] = [
    "/etc/resolv.conf",
    "/etc/hosts",
    "/etc/host.conf",
    "/etc/nsswitch.conf",
    "/etc/gai.conf",
    "/etc/ld.so.cache",
    "/run/systemd/resolve",
    "/usr",
    "/lib",
    "/lib64",
];

#[rustfmt::skip]
const COMMON: &[i64] = &[
    SYS_brk, SYS_mmap, SYS_mremap, SYS_mprotect, SYS_munmap, SYS_madvise, SYS_getrandom, SYS_clock_gettime,
    SYS_openat, SYS_close, SYS_read, SYS_pread64, SYS_write, SYS_writev, SYS_pwrite64, SYS_lseek, SYS_fcntl,
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_fstatfs, SYS_fsync, SYS_fdatasync,
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait, SYS_eventfd2, SYS_poll, SYS_ppoll, SYS_futex,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall, SYS_clock_nanosleep,
    SYS_set_robust_list, SYS_rseq, SYS_sched_yield, SYS_sched_getaffinity, SYS_getpid, SYS_gettid, SYS_exit, SYS_exit_group,
];
#[rustfmt::skip]
const FOR_DIRECTORY: &[i64] = &[
    SYS_getdents64, SYS_mkdir, SYS_mkdirat, SYS_rename, SYS_renameat, SYS_linkat, SYS_unlink, SYS_unlinkat, SYS_readlink,
];
#[rustfmt::skip]
const FOR_BUCKET: &[i64] = &[
    SYS_connect, SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_recvfrom, SYS_recvmsg, SYS_shutdown, SYS_getsockopt,
    SYS_setsockopt, SYS_getsockname, SYS_getpeername, SYS_uname,
];

/// For a bucket the process gets a user of its own and one TCP port. For a directory it keeps its user, so that other
/// processes can read what it writes, and gets that directory and no socket. It must have no other thread yet.
pub fn confine(location: &Location) -> Result<()> {
    let thread = CLONE_THREAD as u64;
    let syscalls = Syscalls::default()
        .allow(COMMON)
        .allow_masked(SYS_clone, 0, thread, thread)?
        // Tokio makes a pair for its signals. A connected stream can reach no other socket.
        .allow_masked(SYS_socketpair, 1, 0xf, SOCK_STREAM as u64)?
        .allow_with(SYS_prctl, 0, &[PR_SET_NAME as u64])?
        .allow_with(SYS_ioctl, 1, &[FIONBIO, FIONREAD])?;
    if let Some(directory) = location.directory() {
        Confinement { account: None, landlock: true }.apply_allowing(&[], &[&directory], &[])?;
        return Ok(syscalls.allow(FOR_DIRECTORY).enforce()?);
    }
    // The reservation ends with this function. From then on the user is taken because it has a process.
    let preferred = Account::for_tender(fastrand::u64(..));
    let user = rustix::process::geteuid().is_root().then(|| Reservation::first_free(preferred));
    let user = user.transpose()?;
    let ports = Vec::from_iter(location.port().into_iter().chain([DNS_PORT]));
    Confinement { account: user.as_ref().map(|user| user.account), landlock: true }
        .apply_allowing(&RESOLVER_FILES.map(Path::new), &[], &ports)?;
    let families = [AF_INET, AF_INET6].map(|family| family as u64);
    Ok(syscalls.allow(FOR_BUCKET).allow_with(SYS_socket, 0, &families)?.enforce()?)
}
