//! The calls on handles, and their answers. Flags and modes are Linux's.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use super::Handle;

pub const MAX_NAME_BYTES: usize = 255;

/// The most that the entries of one listing can cost together.
pub const LISTING_BYTES: u32 = 4080;

/// One component of a path. The tender refuses `.`, `..` and anything with a slash.
pub type Name = Vec<u8>;

/// A *node* stands for a file and gives no access to its bytes. A session has one for each file. An
/// *open file* is made from a node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileCall {
    pub on: Handle,
    pub other: Option<Handle>,
    /// On the host. What the call makes is theirs.
    pub caller: Owner,
    /// A change to the file's bytes clears its set-id bits.
    pub drops_privilege: bool,
    pub op: FileOp,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FileOp {
    Lookup(Name),
    Status,
    Change(Changes),
    Make(Name, NewFile),
    /// Fails if the name is taken. Without one, the file is in no directory.
    Create {
        name: Option<Name>,
        mode: u32,
        flags: u32,
    },
    Remove {
        name: Name,
        directory: bool,
    },
    /// Into the other directory.
    Rename {
        name: Name,
        new_name: Name,
        flags: u32,
    },
    Open {
        flags: u32,
    },
    List {
        from: u64,
        room: u32,
        with_nodes: bool,
    },
    ReadLink(Payload),
    Read(u64, Payload),
    Write(u64, Payload),
    Append(Payload),
    Sync(Durability),
    Allocate {
        mode: u32,
        offset: u64,
        len: u64,
    },
    Seek {
        from: u64,
        to_hole: bool,
    },
    /// Into the other file.
    Copy {
        from: u64,
        to: u64,
        len: u64,
    },
    Usage,
    /// Without a name, lists the names. An empty payload asks for the length.
    GetXattr(Option<Name>, Payload),
    /// Without a value, removes it.
    SetXattr {
        name: Name,
        value: Option<Payload>,
        flags: u32,
    },
    /// On an open file, whose node is the other handle. A lock without an owner is the open file's
    /// own, and covers all of it.
    Lock {
        owner: Option<u64>,
        lock: Lock,
        mode: LockMode,
    },
    /// The owner has closed the open file, and loses its locks on the other handle. Without an owner
    /// it was the last to do so, and the locks that were taken through it end.
    Close {
        owner: Option<u64>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum NewFile {
    Directory {
        mode: u32,
    },
    Special {
        mode: u32,
        device: (u32, u32),
    },
    Symlink(Payload),
    /// To the other handle.
    Link,
}

/// Bytes of the request: readable ones where they go to the host, and else writable ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Payload {
    pub start: u32,
    pub len: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum NewTime {
    Now,
    At(Time),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<NewTime>,
    pub modified: Option<NewTime>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Durability {
    Data,
    File,
    /// All of the filesystem that a directory's node is on.
    Filesystem,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockKind {
    Shared,
    Exclusive,
    Unlocked,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    pub kind: LockKind,
    pub start: i64,
    /// Zero has no end.
    pub len: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockMode {
    /// Only says which lock is in the way.
    Test,
    Try,
    Wait,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Done,
    /// Of bytes, or an offset.
    Count(u64),
    Status(Status),
    Node(Node),
    Opened(Handle),
    Created(Node, Handle),
    Listing(Vec<Listed>),
    Usage(Usage),
    Lock(Lock),
    Bytes(Vec<u8>),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub inode: u64,
    pub size: u64,
    pub blocks: u64,
    /// Of the last access, modification and change.
    pub times: [Time; 3],
    pub mode: u32,
    pub links: u32,
    pub owner: Owner,
    pub device: (u32, u32),
    pub block_bytes: u32,
    /// Its directory is on another mount or device. Known only where it was found by name.
    pub is_mount: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub handle: Handle,
    pub status: Status,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Listed {
    pub name: Name,
    pub inode: u64,
    /// The type bits of its mode, shifted down.
    pub kind: u8,
    /// Where the listing goes on after it.
    pub next: u64,
    pub node: Option<Node>,
}

impl Listed {
    /// How much of a listing's room an entry takes.
    pub fn cost(name_bytes: usize, with_node: bool) -> u32 {
        name_bytes.next_multiple_of(8) as u32 + if with_node { 152 } else { 24 }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// In all, free, and free for anyone.
    pub blocks: [u64; 3],
    /// In all, and free.
    pub files: [u64; 2],
    pub block_bytes: u32,
    pub fragment_bytes: u32,
    pub name_bytes: u32,
}
