//! Turning a fuzzer's bytes into values that get past the first checks.

use arbitrary::{Result, Unstructured};

/// Draws a number that is usually in `0..=bound`, where it can pass the checks, and sometimes far outside.
pub fn plausible(input: &mut Unstructured, bound: u64) -> Result<u64> {
    match input.int_in_range(0..=15)? {
        0 => input.arbitrary(),
        1 => Ok(u64::MAX - input.int_in_range(0..=bound)?),
        _ => input.int_in_range(0..=bound),
    }
}
