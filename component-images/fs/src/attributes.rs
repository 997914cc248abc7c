//! Attributes, plain and extended, and the ids in them.

use bulkhead_abi::fs::{
    Answer, CacheMode, Changes, FileOp, Handle, IdRules, Name, NewTime, Status, Time,
};
use bulkhead_fuse::{
    ATTR_SUBMOUNT, Attr, AttrOut, GETATTR_FH, S_IFDIR, S_IFMT, SetAttr, option, valid,
};

use crate::errno;
use crate::exchange::{Exchange, Served, answer};

const DAY_SECONDS: u64 = 86_400;
const NANOS_PER_SECOND: u32 = 1_000_000_000;

impl Exchange {
    pub fn cache_seconds(&self) -> u64 {
        match self.settings.cache {
            CacheMode::Never | CacheMode::Shared => 0,
            CacheMode::Auto => 1,
            CacheMode::Metadata | CacheMode::Always => DAY_SECONDS,
        }
    }

    pub fn attributes(&self, status: &Status) -> Attr {
        let (major, minor) = status.device;
        let is_submount = status.is_mount
            && status.mode & S_IFMT == S_IFDIR
            && self.options & option::SUBMOUNTS != 0;
        Attr {
            inode: status.inode,
            size: status.size,
            blocks: status.blocks,
            seconds: status.times.map(|time| time.seconds),
            nanos: status.times.map(|time| time.nanos),
            mode: status.mode,
            links: status.links,
            uid: self.settings.uids.in_guest(status.owner.uid),
            gid: self.settings.gids.in_guest(status.owner.gid),
            device: minor & 0xff | major << 8 | (minor & !0xff) << 12,
            block_bytes: status.block_bytes,
            flags: if is_submount { ATTR_SUBMOUNT } else { 0 },
        }
    }

    fn say_status(&mut self, status: &Status) {
        self.append_reply(&AttrOut {
            valid_seconds: self.cache_seconds(),
            padding: 0,
            attr: self.attributes(status),
        });
    }

    pub async fn get_attributes(&mut self) -> Served {
        let flags: u32 = self.take()?;
        answer!(Answer::Status(mut status) = self.call(self.node(), FileOp::Status).await);
        // A guest before Linux 6.6 has to cache a file's bytes in order to map them. Before each
        // read it asks for the attributes through the open file, and drops its cache if the
        // modification time differs. The real time can stay the same through a write, so such a
        // request gets a new time each time. `stat` asks without the file, and gets the real time.
        if flags & GETATTR_FH != 0
            && self.settings.cache == CacheMode::Shared
            && !self.maps_uncached()
        {
            let [_, modified, _] = &mut status.times;
            let shift = 1 + (self.header.unique % u64::from(NANOS_PER_SECOND - 1)) as u32;
            modified.nanos = (modified.nanos + shift) % NANOS_PER_SECOND;
        }
        self.say_status(&status);
        Ok(())
    }

    pub async fn set_attributes(&mut self) -> Served {
        let asked: SetAttr = self.take()?;
        let has = |field| asked.valid & field != 0;
        let id = |field, rules: &IdRules, id| {
            has(field).then(|| rules.on_host(id).ok_or(errno::PERM)).transpose()
        };
        let time = |field, now, index: usize| {
            let at = NewTime::At(Time { seconds: asked.seconds[index], nanos: asked.nanos[index] });
            has(field | now).then_some(if has(now) { NewTime::Now } else { at })
        };
        let changes = Changes {
            mode: has(valid::MODE).then_some(asked.mode),
            uid: id(valid::UID, &self.settings.uids, asked.uid)?,
            gid: id(valid::GID, &self.settings.gids, asked.gid)?,
            size: has(valid::SIZE).then_some(asked.size),
            accessed: time(valid::ATIME, valid::ATIME_NOW, 0),
            modified: time(valid::MTIME, valid::MTIME_NOW, 1),
        };
        self.drops_privilege = has(valid::KILL_SUIDGID);
        let on = if has(valid::FH) { Handle(asked.file) } else { self.node() };
        answer!(Answer::Status(status) = self.call(on, FileOp::Change(changes)).await);
        self.say_status(&status);
        Ok(())
    }

    /// Reads an attribute's name. Access control lists are refused, since the tenant would not
    /// enforce them.
    fn take_xattr_name(&mut self) -> Served<Name> {
        Some(self.take_name()?).filter(|name| !name.starts_with(b"system.")).ok_or(errno::OPNOTSUPP)
    }

    pub async fn get_xattr(&mut self, is_named: bool) -> Served {
        if !self.settings.xattrs {
            return Err(errno::NOSYS);
        }
        let [size, _]: [u32; 2] = self.take()?;
        let name = is_named.then(|| self.take_xattr_name()).transpose()?;
        let op = FileOp::GetXattr(name, self.room(Some(size))?);
        answer!(Answer::Count(len) = self.call(self.node(), op).await);
        match size {
            0 => self.append_reply(&[len as u32, 0]),
            _ => self.payload_bytes = len as u32,
        }
        Ok(())
    }

    pub async fn set_xattr(&mut self, has_value: bool) -> Served {
        if !self.settings.xattrs {
            return Err(errno::NOSYS);
        }
        let [size, flags]: [u32; 2] = if has_value { self.take()? } else { [0; 2] };
        let name = self.take_xattr_name()?;
        let value = has_value.then(|| self.take_payload(Some(size))).transpose()?;
        self.call(self.node(), FileOp::SetXattr { name, value, flags }).await.map(drop)
    }
}
