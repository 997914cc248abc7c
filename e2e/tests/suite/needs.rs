use std::path::Path;

pub use bulkhead_e2e::find_program;
use bulkhead_e2e::tenant::MEMORY_BYTES;
use bulkhead_host::memory::{self, Sharing};
use bulkhead_host::parcel::Fd;
use rustix::fs::{MemfdFlags, memfd_create};

#[derive(Debug, Clone, Copy)]
pub enum Need {
    Kvm,
    Root,
    /// FUSE mounts and loop devices.
    Mounts,
    /// Tap devices in network namespaces.
    Taps,
    HugePages,
    Cgroups,
    /// As the hard limit.
    Descriptors(u64),
    Program(&'static str),
    Variable(&'static str),
}

impl Need {
    pub fn lack(self) -> Option<String> {
        match self {
            Self::Kvm => bulkhead_vmms::check_kvm()
                .err()
                .map(|error| format!("no usable /dev/kvm ({error})")),
            Self::Root => (!rustix::process::geteuid().is_root()).then(|| "needs root".into()),
            Self::Mounts => Self::Root.lack().or_else(|| {
                let missing = ["/dev/fuse", "/dev/loop-control"]
                    .into_iter()
                    .find(|device| !Path::new(device).exists());
                missing.map(|device| format!("needs {device}"))
            }),
            Self::Taps => Self::Root.lack().or_else(|| Self::Program("ip").lack()).or_else(|| {
                (!Path::new("/dev/net/tun").exists()).then(|| "needs /dev/net/tun".into())
            }),
            Self::Cgroups => Self::Root.lack().or_else(|| {
                own_cgroup().is_none().then(|| "needs cgroup2 mounted for writing".into())
            }),
            Self::HugePages => (!has_huge_pages())
                .then(|| "needs four huge pages (vm.nr_overcommit_hugepages)".into()),
            Self::Descriptors(count) => {
                let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
                limit
                    .filter(|&limit| limit < count)
                    .map(|_| format!("needs `ulimit -Hn` of {count}"))
            }
            Self::Variable(name) => {
                std::env::var_os(name).is_none().then(|| format!("needs {name} to be set"))
            }
            Self::Program(name) => {
                find_program(name).is_none().then(|| format!("needs {name} on PATH"))
            }
        }
    }
}

pub fn own_cgroup() -> Option<std::path::PathBuf> {
    let [mounts, own] = ["mounts", "cgroup"]
        .map(|file| std::fs::read_to_string(format!("/proc/self/{file}")).unwrap());
    let root = mounts.lines().find(|line| line.contains(" cgroup2 rw"))?.split(' ').nth(1)?;
    Some(Path::new(root).join(own.lines().find_map(|line| line.strip_prefix("0::/"))?))
}

fn has_huge_pages() -> bool {
    memfd_create("probe", MemfdFlags::HUGETLB | MemfdFlags::CLOEXEC).map(Fd::from).is_ok_and(
        |file| {
            rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, MEMORY_BYTES)
                .is_ok()
                && memory::map(&file, 0, MEMORY_BYTES as usize, Sharing::Shared).is_ok()
        },
    )
}
