//! Times as people spell them: 25ms, 1h 30m.

use std::time::Duration;

use crate::quoted;

const MAX_BYTES: usize = 40;
const MAX_DIGITS: usize = 9;

/// Parses a duration. The input's length is limited first, since `humantime` would overflow and panic on huge numbers.
pub fn parse(typed: &str) -> Result<Duration, String> {
    if typed.len() > MAX_BYTES
        || typed
            .split(|c: char| !c.is_ascii_digit() && !c.is_whitespace())
            .any(|number| number.trim().len() > MAX_DIGITS)
    {
        return Err(format!("{} is too long a time", quoted(typed)));
    }
    humantime::parse_duration(typed).map_err(|_| {
        format!("{} is not a time with a unit, such as 25ms, 30s or 24h", quoted(typed))
    })
}
