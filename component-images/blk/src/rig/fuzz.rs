//! The fuzz target of the image parsers.

use alloc::vec;
use alloc::vec::Vec;

use bulkhead_abi::blk::{DiskPage, Format};

use super::{Kind, Rig};
use crate::qcow2;

const CLUSTER: usize = 64 << 10;
const SEED_BYTES: u64 = 8 * CLUSTER as u64;

/// Makes the sound image that the fuzzer mutates. It has a header, tables and some data, each in its own clusters.
fn seed(page: &'static DiskPage) -> Vec<u8> {
    let opened = Rig::open(page, vec![(Format::Qcow2, qcow2::create(None, None))], SEED_BYTES, 1);
    let mut rig = opened.ok().expect("a new image opens");
    rig.submit(0, Kind::Write, CLUSTER as u64 - 512, vec![1; 1024]);
    rig.finish(0);
    close(page, rig)
}

fn close(page: &'static DiskPage, mut rig: Rig) -> Vec<u8> {
    match Rig::open(page, vec![(Format::Qcow2, rig.media.remove(0).content)], 0, 1) {
        Ok(mut rig) => rig.media.remove(0).content,
        Err((error_message, _)) => {
            panic!("an image that was accepted has become unsound: {error_message}")
        }
    }
}

/// Returns the fuzz target. Its input is a list of changes to a sound image, or else a whole file.
///
/// The target checks that a refused image is left unchanged, and that an accepted image keeps what is written and stays
/// sound. It returns whether the image was accepted.
pub fn fuzz(page: &'static DiskPage) -> impl Fn(&[u8]) -> bool {
    let seed = seed(page);
    move |input| {
        let (format, image) = match input {
            [b'Q', ..] => (Format::Qcow2, input.to_vec()),
            [b'L', ..] => (Format::Luks, input.to_vec()),
            _ => (Format::Qcow2, changed(seed.clone(), input)),
        };
        let mut rig = match Rig::open(page, vec![(format, image.clone())], 0, 1) {
            Ok(rig) => rig,
            Err((error_message, media)) => {
                assert!(
                    media[0].content == image || error_message.contains("the host could not"),
                    "{error_message}"
                );
                return false;
            }
        };
        for offset in (0..rig.bytes().min(SEED_BYTES)).step_by(CLUSTER) {
            let [_, written, read] =
                [(Kind::Read, 0), (Kind::Write, 7), (Kind::Read, 0)].map(|(kind, byte)| {
                    rig.submit(0, kind, offset, vec![byte; 512]);
                    rig.finish(0)
                });
            assert!(written.has_failed || read.bytes == written.bytes);
        }
        close(page, rig);
        true
    }
}

fn changed(mut image: Vec<u8>, changes: &[u8]) -> Vec<u8> {
    let clusters = image.len() / CLUSTER;
    for &[cluster, place, value] in changes.as_chunks().0 {
        image[usize::from(cluster) % clusters * CLUSTER + usize::from(place)] = value;
    }
    image
}

#[cfg(test)]
mod tests {
    #[test]
    fn seeded_images() {
        let target = super::fuzz(crate::rig::new_page());
        let mut random = fastrand::Rng::with_seed(1);
        let mut change = || [random.u8(..8), random.u8(..112), random.u8(..) >> random.u8(..8)];
        let accepted = (0..1500).filter(|_| target([change(), change()].as_flattened())).count();
        assert!((200..1300).contains(&accepted), "{accepted} were accepted");
    }
}
