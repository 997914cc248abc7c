//! Reading and patching the fields of a message in place. A message that is too short is `EINVAL`.

use bulkhead_fuse::Dirent;
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub fn get<T: FromBytes>(bytes: &[u8], at: usize) -> Result<T, Errno> {
    Ok(T::read_from_prefix(bytes.get(at..).ok_or(Errno::INVAL)?).map_err(|_| Errno::INVAL)?.0)
}

pub fn put<T: IntoBytes + Immutable>(bytes: &mut [u8], at: usize, value: T) -> Result<(), Errno> {
    value.write_to_prefix(bytes.get_mut(at..).ok_or(Errno::INVAL)?).map_err(|_| Errno::INVAL)
}

/// The string at `at`, without its terminating zero.
pub fn text(bytes: &[u8], at: usize) -> Result<&[u8], Errno> {
    let rest = bytes.get(at..).ok_or(Errno::INVAL)?;
    Ok(&rest[..rest.iter().position(|&byte| byte == 0).ok_or(Errno::INVAL)?])
}

/// The entries of a `READDIR` reply, each as its name, the offset of the next, and all its bytes.
pub fn listed(mut listing: &[u8]) -> impl Iterator<Item = (&[u8], u64, &[u8])> {
    std::iter::from_fn(move || {
        let dirent: Dirent = get(listing, 0).ok()?;
        let name = size_of::<Dirent>()..size_of::<Dirent>() + dirent.name_bytes as usize;
        let (entry, rest) = listing.split_at_checked(name.end.next_multiple_of(8))?;
        listing = rest;
        Some((&entry[name], dirent.next, entry))
    })
}
