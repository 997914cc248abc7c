//! Byte counts as Kubernetes spells them.

use crate::{nearest, quoted};

const BINARY: [(&str, u64); 5] =
    [("Pi", 1 << 50), ("Ti", 1 << 40), ("Gi", 1 << 30), ("Mi", 1 << 20), ("Ki", 1 << 10)];
const DECIMAL: [(&str, u64); 5] =
    [("T", 1_000_000_000_000), ("G", 1_000_000_000), ("M", 1_000_000), ("k", 1000), ("", 1)];

pub fn parse(typed: &str) -> Result<u64, String> {
    let (number, unit) = typed
        .split_at(typed.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(typed.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = format!("{whole}{fraction}").parse::<u64>().ok().filter(|_| fraction.len() < 20);
    let digits = digits.ok_or_else(|| format!("{} is not a size, such as 64Mi", quoted(typed)))?;
    let Some((_, scale)) = BINARY.iter().chain(&DECIMAL).find(|(name, _)| *name == unit) else {
        let suggestion = nearest(
            &format!("{number}{}", unit.trim()),
            BINARY.map(|(name, _)| format!("{number}{name}")),
        );
        return Err(format!("{} is not a unit{suggestion}", quoted(unit)));
    };
    let scaled = u128::from(digits) * u128::from(*scale);
    let divisor = 10u128.pow(fraction.len() as u32);
    if scaled % divisor != 0 {
        return Err(format!("{} is not a whole number of bytes", quoted(typed)));
    }
    (scaled / divisor).try_into().map_err(|_| format!("{} is too large", quoted(typed)))
}

/// Parses a field that has been validated. An empty field gives zero.
pub fn bytes(valid: &str) -> u64 {
    parse(valid).unwrap_or(0)
}

pub fn format(bytes: u64) -> String {
    let unit = BINARY.iter().find(|(_, scale)| bytes > 0 && bytes.is_multiple_of(*scale));
    unit.map_or_else(|| bytes.to_string(), |(name, scale)| format!("{}{name}", bytes / scale))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_exact_or_refused_with_the_nearest_unit() {
        assert_eq!(
            ["64Mi", "1.5Gi", "2G", "4096"].map(bytes),
            [64 << 20, 3 << 29, 2_000_000_000, 4096]
        );
        assert_eq!([64 << 20, 3 << 29, 1000, 0].map(format), ["64Mi", "1536Mi", "1000", "0"]);
        for (typed, error_message) in [
            ("64MB", "did you mean \"64Mi\""),
            ("2 GiB", "did you mean \"2Gi\""),
            ("64m", "did you mean \"64Mi\""),
            ("0.1Ki", "whole number"),
            ("-1Gi", "not a size"),
            ("1.2.3", "not a size"),
            ("99999999Pi", "too large"),
        ] {
            assert!(
                parse(typed).unwrap_err().contains(error_message),
                "{typed}: {:?}",
                parse(typed)
            );
        }
    }
}
