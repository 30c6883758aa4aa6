//! Lengths of time, as people type them.

use std::time::Duration;

/// Keeps every date that is reckoned from a duration in range.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// The error goes on a sentence that begins with the text.
pub fn parse(text: &str) -> Result<Duration, &'static str> {
    let lower = text.trim().to_lowercase();
    let mut units = text.split(|it: char| !it.is_alphabetic());
    if units.any(|unit| unit == "M") && !lower.contains(['h', 's']) {
        return Err("could mean minutes or months; write m or months");
    }
    match humantime::parse_duration(&lower) {
        Ok(duration) if duration > LONGEST => Err("is longer than 100 years"),
        Ok(duration) => Ok(duration),
        Err(_) => Err("is not a duration such as 90s, 1h30m or 7d"),
    }
}

/// Zero is refused, since it means "at once" to some and "never" to others.
pub fn parse_ttl(text: &str) -> Result<Duration, &'static str> {
    Some(parse(text)?).filter(|ttl| !ttl.is_zero()).ok_or("is zero; leave it out to keep the snapshot")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_work_as_people_type_them() {
        for text in ["1h30m", " 1H 30M\n", "90 Minutes", "1.5h", "5400s", "1 hour 30 min"] {
            assert_eq!(parse_ttl(text), Ok(Duration::from_secs(5400)), "{text:?}");
        }
        assert_eq!(parse_ttl("7D"), Ok(Duration::from_secs(7 * 24 * 3600)));
    }

    #[test]
    fn a_doubtful_ttl_is_refused() {
        for text in ["", " ", "7", "0", "0s", "-1h", "6M", "1Y6M", "soon", "7dd", "101y", "99999999999999999999d"] {
            assert!(parse_ttl(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn any_text_gives_a_bounded_ttl_or_an_error() {
        let mut rng = fastrand::Rng::with_seed(1);
        let pieces = ["0", "1", "999999999", "18446744073709551615", ".", " ", "s", "M", "h", "y", "ns", "é", "-"];
        let mut text = || String::from_iter((0..rng.usize(..7)).filter_map(|_| rng.choice(pieces)));
        let accepted: Vec<_> = (0..20_000).filter_map(|_| parse_ttl(&text()).ok()).collect();
        assert!(accepted.len() > 100 && accepted.iter().all(|ttl| !ttl.is_zero() && *ttl <= LONGEST));
    }
}
