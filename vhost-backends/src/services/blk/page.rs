//! Reading and writing a disk's page of the window, for a tender and for an image job.

use std::sync::atomic::Ordering::Relaxed;

use bulkhead_abi::blk::DiskPage;
use bulkhead_abi::load_bytes;

use super::state::SharedDisk;

pub fn copy_journal(state: &SharedDisk, page: &DiskPage) {
    for (words, record) in page.journal.iter().zip(&state.journal) {
        words.iter().zip(record.get()).for_each(|(word, value)| word.store(value, Relaxed));
    }
}

/// What the component has found wrong with the image, as printable text.
pub fn error_message(page: &DiskPage) -> String {
    let bytes = load_bytes(&page.error_message, size_of_val(&page.error_message));
    let text = bytes.iter().take_while(|&&byte| byte != 0);
    text.map(|&byte| if byte.is_ascii_graphic() { byte as char } else { ' ' }).collect()
}
