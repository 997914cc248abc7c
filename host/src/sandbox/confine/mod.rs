//! Giving up rights irreversibly: the user, capabilities, files (Landlock) and system calls (seccomp).

mod users;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, AccessNet, NetPort, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, RulesetStatus, path_beneath_rules,
};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch, sock_filter,
};
use serde::{Deserialize, Serialize};

pub use self::users::{Account, Reservation, ReserveError};

/// Why a process could not confine itself.
#[derive(Debug, thiserror::Error)]
pub enum ConfineError {
    #[error("cannot drop privileges")]
    Privileges(#[from] io::Error),
    #[error("cannot become user {0}; name one that exists here with --user")]
    Account(u32, #[source] nix::Error),
    #[error(
        "this kernel has no Landlock; enable it, or accept weaker containment with --no-landlock"
    )]
    NoLandlock,
    #[error("cannot wall in the shared directory; a container may need --sandbox chroot or none")]
    SandboxMode(#[source] io::Error),
    #[error("cannot run {}", .0.display())]
    Program(std::path::PathBuf, #[source] io::Error),
    #[error("cannot apply Landlock")]
    Landlock(#[from] RulesetError),
    #[error("cannot build the seccomp filter")]
    Filter(#[from] seccompiler::BackendError),
    #[error("cannot apply the seccomp filter")]
    Seccomp(#[from] seccompiler::Error),
}

/// How a process confines itself, apart from its seccomp filter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confinement {
    /// Who to become. Only root can become anyone else.
    pub account: Option<Account>,
    pub landlock: bool,
}

/// The paths and the group that a confined process keeps. Paths that do not exist are left out.
#[derive(Default)]
pub(crate) struct AllowedPaths<'a> {
    pub readable: &'a [&'a Path],
    pub writable: &'a [&'a Path],
    pub group: Option<u32>,
}

impl AllowedPaths<'_> {
    /// Builds the Landlock rules. This opens the paths, so call it while the present user can still reach them.
    fn rules(&self) -> Vec<Result<PathBeneath<PathFd>, RulesetError>> {
        let readable = path_beneath_rules(self.readable, AccessFs::from_read(ABI::V5));
        readable.chain(path_beneath_rules(self.writable, AccessFs::from_all(ABI::V5))).collect()
    }
}

/// Moves the caller to a network of its own, which has no interface.
pub fn leave_network() -> io::Result<()> {
    Ok(nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET)?)
}

impl Confinement {
    /// Leaves the process its open descriptors, and no file, TCP port or capability. Call it before
    /// starting any thread: Landlock and capabilities cover only the caller and what it starts.
    pub fn apply(self) -> Result<(), ConfineError> {
        self.apply_keeping(&AllowedPaths::default(), CapabilitySet::empty())
    }

    pub fn apply_reading(self, readable: &Path) -> Result<(), ConfineError> {
        self.apply_keeping(
            &AllowedPaths { readable: &[readable], ..AllowedPaths::default() },
            CapabilitySet::empty(),
        )
    }

    /// As [`Self::apply`], but leaves the process these paths, and lets it connect to these TCP ports. A process that
    /// stays root can use the paths whoever owns them.
    pub fn apply_allowing(
        self,
        readable: &[&Path],
        writable: &[&Path],
        ports: &[u16],
    ) -> Result<(), ConfineError> {
        let rules = AllowedPaths { readable, writable, group: None }.rules();
        let had = rustix::thread::capabilities(None).map_err(io::Error::from)?.permitted;
        let kept = if self.account.is_none() {
            CapabilitySet::DAC_OVERRIDE
        } else {
            CapabilitySet::empty()
        };
        self.drop_privileges(None, kept & had)?;
        self.apply_landlock(rules, ports, true)
    }

    pub(crate) fn apply_keeping(
        self,
        paths: &AllowedPaths,
        kept: CapabilitySet,
    ) -> Result<(), ConfineError> {
        self.restrict(paths.group, kept, paths.rules())
    }

    /// Applies only Landlock, for a process that stays root. It does not set `no_new_privs`, which would
    /// take root's privileges away at the next `exec`.
    pub(crate) fn apply_landlock_alone(self, paths: &AllowedPaths) -> Result<(), ConfineError> {
        self.apply_landlock(paths.rules(), &[], false)
    }

    pub(crate) fn restrict<F: AsFd>(
        self,
        group: Option<u32>,
        kept: CapabilitySet,
        rules: impl IntoIterator<Item = Result<PathBeneath<F>, RulesetError>>,
    ) -> Result<(), ConfineError> {
        self.drop_privileges(group, kept)?;
        self.apply_landlock(rules, &[], true)
    }

    fn drop_privileges(self, group: Option<u32>, kept: CapabilitySet) -> Result<(), ConfineError> {
        if let Some(account) = self.account {
            account.assume(group).map_err(|error| ConfineError::Account(account.uid, error))?;
        }
        Ok(Self::drop_capabilities(kept)?)
    }

    fn apply_landlock<F: AsFd>(
        self,
        rules: impl IntoIterator<Item = Result<PathBeneath<F>, RulesetError>>,
        ports: &[u16],
        no_new_privs: bool,
    ) -> Result<(), ConfineError> {
        if self.landlock {
            let ruleset = Ruleset::default()
                .handle_access(AccessFs::from_all(ABI::V5))?
                .handle_access(AccessNet::from_all(ABI::V5))?;
            let ruleset = ruleset.create()?.no_new_privs(no_new_privs).add_rules(rules)?;
            let connect = |&port| Ok::<_, RulesetError>(NetPort::new(port, AccessNet::ConnectTcp));
            let ruleset = ruleset.add_rules(ports.iter().map(connect))?;
            if ruleset.restrict_self()?.ruleset == RulesetStatus::NotEnforced {
                return Err(ConfineError::NoLandlock);
            }
        }
        Ok(())
    }

    fn drop_capabilities(kept: CapabilitySet) -> io::Result<()> {
        let inheritable = CapabilitySet::empty();
        set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?;
        set_no_new_privs(true)?;
        // Neither a core file nor a debugger of the same user may read tenant memory.
        Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
    }
}

/// Makes `setxattrat` and every later system call fail as they do on Linux 6.12, and with them all
/// of the x32 ABI. A list of forbidden calls cannot name those that a new kernel adds.
pub(crate) fn forbid_new_syscalls() -> Result<(), ConfineError> {
    use libc::{BPF_ABS, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    const SETXATTRAT: u32 = 463;
    let number_offset = std::mem::offset_of!(libc::seccomp_data, nr) as u32;
    let instruction = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    Ok(seccompiler::apply_filter(&[
        instruction(BPF_LD | BPF_W | BPF_ABS, number_offset, 0),
        instruction(BPF_JMP | BPF_JGE | BPF_K, SETXATTRAT, 1),
        instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0),
        instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ])?)
}

/// A list of allowed system calls.
#[derive(Default)]
pub struct Syscalls(BTreeMap<i64, Vec<SeccompRule>>);

impl Syscalls {
    pub fn allow(mut self, calls: &[i64]) -> Self {
        self.0.extend(calls.iter().map(|&call| (call, Vec::new())));
        self
    }

    /// Allows a call whose argument is one of `values`.
    pub fn allow_with(self, call: i64, argument: u8, values: &[u64]) -> Result<Self, ConfineError> {
        values.iter().try_fold(self, |list, &value| {
            list.allow_masked(call, argument, u32::MAX.into(), value)
        })
    }

    /// Allows a call whose first arguments are exactly these.
    pub fn allow_exactly(mut self, call: i64, arguments: &[u64]) -> Result<Self, ConfineError> {
        let conditions = (0..).zip(arguments).map(|(index, &value)| {
            SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value)
        });
        let rule = SeccompRule::new(conditions.collect::<Result<_, _>>()?)?;
        self.0.entry(call).or_default().push(rule);
        Ok(self)
    }

    /// Allows a call whose argument has `value` in the bits of `mask`.
    pub fn allow_masked(
        mut self,
        call: i64,
        argument: u8,
        mask: u64,
        value: u64,
    ) -> Result<Self, ConfineError> {
        let condition = SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::MaskedEq(mask),
            value,
        )?;
        self.0.entry(call).or_default().push(SeccompRule::new(vec![condition])?);
        Ok(self)
    }

    /// A filter under which any other call ends the process.
    pub fn or_die(self) -> Result<BpfProgram, ConfineError> {
        self.compile(SeccompAction::KillProcess)
    }

    /// Applies the list to every thread. Any other call then fails with `ENOSYS`, which is the one error that C
    /// libraries expect from the calls that they try on their own.
    pub fn enforce(self) -> Result<(), ConfineError> {
        Ok(seccompiler::apply_filter_all_threads(
            &self.compile(SeccompAction::Errno(libc::ENOSYS as u32))?,
        )?)
    }

    /// Uses the list as a deny list: these calls fail, and all others work.
    pub(crate) fn forbid(self) -> Result<(), ConfineError> {
        let refusal = SeccompAction::Errno(libc::EPERM as u32);
        let filter: BpfProgram =
            SeccompFilter::new(self.0, SeccompAction::Allow, refusal, TargetArch::x86_64)?
                .try_into()?;
        Ok(seccompiler::apply_filter(&filter)?)
    }

    fn compile(self, otherwise: SeccompAction) -> Result<BpfProgram, ConfineError> {
        Ok(SeccompFilter::new(self.0, otherwise, SeccompAction::Allow, TargetArch::x86_64)?
            .try_into()?)
    }
}
