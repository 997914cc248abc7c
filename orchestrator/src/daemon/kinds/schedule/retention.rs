//! Which of a schedule's backups are kept.

use std::time::{Duration, UNIX_EPOCH};

use bulkhead_proto::Retention;

const DAY_SECONDS: u64 = 24 * 3600;
const DEFAULT_LAST: u32 = 7;

/// Says for each backup whether it is kept. `times` are in seconds since 1970, the newest first.
pub fn kept(times: &[u64], keep: Option<Retention>) -> Vec<bool> {
    let keep = keep.filter(|keep| *keep != Retention::default());
    let keep = keep.unwrap_or(Retention { last: DEFAULT_LAST, ..Default::default() });
    let mut kept = Vec::from_iter((0..).take(times.len()).map(|index| index < keep.last.max(1)));
    let day: fn(u64) -> String = |time| (time / DAY_SECONDS).to_string();
    // A week begins on Monday, and 1 January 1970 was a Thursday.
    let week: fn(u64) -> String = |time| ((time / DAY_SECONDS + 3) / 7).to_string();
    let month: fn(u64) -> String = |time| {
        format!(
            "{:.7}",
            humantime::format_rfc3339(UNIX_EPOCH + Duration::from_secs(time)).to_string()
        )
    };
    for (count, period) in [(keep.daily, day), (keep.weekly, week), (keep.monthly, month)] {
        let is_newest =
            |&index: &usize| index == 0 || period(times[index - 1]) != period(times[index]);
        for index in (0..times.len()).filter(is_newest).take(count as usize) {
            kept[index] = true;
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept_of(times: &[&'static str], keep: Retention) -> Vec<&'static str> {
        let seconds = |time: &&str| {
            let time = humantime::parse_rfc3339(&format!("{time}:00:00Z")).unwrap();
            time.duration_since(UNIX_EPOCH).unwrap().as_secs()
        };
        let kept = kept(&Vec::from_iter(times.iter().map(seconds)), Some(keep));
        times.iter().zip(kept).filter(|(_, is_kept)| *is_kept).map(|(time, _)| *time).collect()
    }

    #[test]
    fn each_period_keeps_its_newest_backup() {
        // 4 January 2027 is a Monday.
        let times = [
            "2027-01-04T09",
            "2027-01-04T01",
            "2027-01-03T23",
            "2027-01-01T05",
            "2026-12-31T05",
            "2026-12-27T05",
            "2026-10-01T00",
        ];
        let none = Retention::default();
        assert_eq!(kept_of(&times, none), times);
        assert_eq!(kept_of(&times, Retention { last: 2, ..none }), times[..2]);
        assert_eq!(kept_of(&times, Retention { daily: 3, ..none }), [times[0], times[2], times[3]]);
        assert_eq!(
            kept_of(&times, Retention { weekly: 3, ..none }),
            [times[0], times[2], times[5]]
        );
        assert_eq!(
            kept_of(&times, Retention { monthly: 9, ..none }),
            [times[0], times[4], times[6]]
        );
    }
}
