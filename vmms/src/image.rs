//! Reading a sealed image, which is untrusted, and placing it in memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bulkhead_abi::entry::{LABEL_SECTION, Label};
use bulkhead_host::ipc::Fd;
use bulkhead_host::memory::{self, PAGE_BYTES};
use object::LittleEndian as Le;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, Rela, SectionHeader};
use sha2::{Digest, Sha256};
use zerocopy::FromBytes;

use crate::layout::{Access, Region};

pub const MAX_IMAGE_BYTES: usize = 16 << 20;
const MAX_MEMORY_BYTES: u64 = 64 << 20;
const MAX_SEGMENTS: usize = 16;

/// Why a file cannot be used as a sealed image.
#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("not a sealed image")]
    Elf(#[from] object::Error),
    #[error("not a sealed image: {0}")]
    Unsound(&'static str),
    #[error("the image speaks window version {0}, and this tender speaks {ours}", ours = bulkhead_abi::VERSION)]
    Version(u32),
    #[error("not an image of the {0} service")]
    Service(&'static str),
    #[error("cannot read the image")]
    Io(#[from] io::Error),
}

/// A sealed image that has been parsed and checked.
pub struct Image {
    digest: [u8; 32],
    pub(crate) entry: usize,
    pub(crate) regions: Vec<Region>,
    /// An immutable copy of the file. Every tender of a backend shares its pages.
    file: Fd,
    /// The parts of the file to load, each with its offset in memory.
    contents: Vec<(u64, Range<usize>)>,
    /// The addresses to relocate: where each is stored, and its value relative to the load address.
    relocations: Vec<(u64, i64)>,
}

impl Image {
    pub fn open(file: &Fd, service: &'static str) -> Result<Self, ImageError> {
        let bytes = &memory::read_whole(file)?[..];
        let header = FileHeader64::<Le>::parse(bytes)?;
        require(header.e_type(Le) == elf::ET_DYN, "it is not position-independent")?;
        require(header.e_machine(Le) == elf::EM_X86_64, "it is not for x86-64")?;
        let sections = header.sections(Le, bytes)?;
        let label = sections.section_by_name(Le, LABEL_SECTION.as_bytes());
        let label = label
            .and_then(|(_, section)| Label::read_from_bytes(section.data(Le, bytes).ok()?).ok());
        match label.ok_or(ImageError::Unsound("it has no label"))? {
            Label { version, .. } if version != bulkhead_abi::VERSION => {
                return Err(ImageError::Version(version));
            }
            label if label != Label::new(service) => return Err(ImageError::Service(service)),
            _ => {}
        }

        let mut image = Self {
            digest: Sha256::digest(bytes).into(),
            entry: header.e_entry(Le) as usize,
            regions: Vec::new(),
            file: file.clone(),
            contents: Vec::new(),
            relocations: Vec::new(),
        };
        image.read_segments(header.program_headers(Le, bytes)?, bytes)?;
        let is_code = |region: &Region| {
            region.access == Access::Execute && region.range.contains(&image.entry)
        };
        require(image.regions.iter().any(is_code), "its entry point is not code")?;
        for section in sections.iter() {
            for relocation in
                section.rela(Le, bytes)?.map_or(&[][..], |(relocations, _)| relocations)
            {
                require(
                    relocation.r_type(Le, false) == elf::R_X86_64_RELATIVE,
                    "it needs a dynamic linker",
                )?;
                let inside = relocation.r_offset(Le).saturating_add(8) <= image.end() as u64;
                require(inside, "a relocation lies outside it")?;
                require(
                    image.relocations.len() < bytes.len() / 24,
                    "its relocation tables overlap",
                )?;
                image.relocations.push((relocation.r_offset(Le), relocation.r_addend(Le)));
            }
        }
        Ok(image)
    }

    fn read_segments(
        &mut self,
        headers: &[elf::ProgramHeader64<Le>],
        bytes: &[u8],
    ) -> Result<(), ImageError> {
        let extent = |header: &elf::ProgramHeader64<Le>| {
            header.p_vaddr(Le)..header.p_vaddr(Le).saturating_add(header.p_memsz(Le))
        };
        let relocated_only =
            headers.iter().find(|header| header.p_type(Le) == elf::PT_GNU_RELRO).map(extent);
        for header in headers.iter().filter(|header| header.p_type(Le) == elf::PT_LOAD) {
            let Range { start, end } = extent(header);
            require(end <= MAX_MEMORY_BYTES, "it needs more than 64 MiB")?;
            let content =
                header.data(Le, bytes).map_err(|()| ImageError::Unsound("it is truncated"))?;
            require(content.len() as u64 <= end - start, "a segment overflows")?;
            let range = start as usize / PAGE_BYTES * PAGE_BYTES
                ..(end as usize).next_multiple_of(PAGE_BYTES);
            require(self.end() <= range.start && !range.is_empty(), "its segments share a page")?;
            require(self.regions.len() < MAX_SEGMENTS, "it has too many segments")?;
            let flags = header.p_flags(Le);
            let access = match (flags.contains(elf::PF_W), flags.contains(elf::PF_X)) {
                (true, true) => {
                    return Err(ImageError::Unsound("a segment is both writable and executable"));
                }
                (true, false) if relocated_only != Some(start..end) => Access::Write,
                (false, true) => Access::Execute,
                _ => Access::Read,
            };
            self.regions.push(Region { range, access });
            let place = header.p_offset(Le) as usize;
            self.contents
                .extend((!content.is_empty()).then(|| (start, place..place + content.len())));
        }
        Ok(())
    }

    /// The SHA-256 of the file.
    pub fn digest(&self) -> [u8; 32] {
        self.digest
    }

    pub(crate) fn end(&self) -> usize {
        self.regions.last().map_or(0, |region| region.range.end)
    }

    pub(crate) fn load(&self, memory: &File, base: u64) -> io::Result<()> {
        for (offset, part) in &self.contents {
            let mut content = vec![0; part.len()];
            self.file.read_exact_at(&mut content, part.start as u64)?;
            memory.write_all_at(&content, *offset)?;
        }
        for &(offset, addend) in &self.relocations {
            memory.write_all_at(&base.wrapping_add_signed(addend).to_le_bytes(), offset)?;
        }
        Ok(())
    }
}

fn require(condition: bool, otherwise: &'static str) -> Result<(), ImageError> {
    if condition { Ok(()) } else { Err(ImageError::Unsound(otherwise)) }
}

#[cfg(test)]
mod tests {
    use bulkhead_images::BLK;
    use zerocopy::IntoBytes;

    use super::*;

    fn parse(bytes: &[u8], service: &'static str) -> Result<Image, ImageError> {
        Image::open(&memory::immutable_file("test", bytes)?, service)
    }

    #[test]
    fn an_image_of_another_service_or_version_is_refused() {
        assert!(parse(BLK, "blk").is_ok());
        assert!(matches!(parse(BLK, "net"), Err(ImageError::Service("net"))));
        let label = Label::new("blk");
        let mut newer = BLK.to_vec();
        newer[BLK.windows(16).position(|bytes| bytes == label.as_bytes()).unwrap()] = 200;
        assert!(matches!(parse(&newer, "blk"), Err(ImageError::Version(200))));
    }

    #[test]
    fn a_damaged_header_is_refused_or_still_fits() {
        let mut refused = 0;
        for index in (0..2048).chain(BLK.len() - 1200..BLK.len()) {
            let mut damaged = BLK.to_vec();
            damaged[index] ^= 0xff;
            match parse(&damaged, "blk") {
                Ok(image) => assert!(image.end() as u64 <= MAX_MEMORY_BYTES),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 100, "{refused}");
    }
}
