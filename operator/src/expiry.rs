//! When a snapshot's `ttl` runs out.

use std::time::{Duration, SystemTime};

use tiffin_api::{Snapshot, duration};

/// How many characters of a bad `ttl` are repeated.
const MAX_QUOTED: usize = 40;

pub enum Expiry {
    Never,
    At(SystemTime),
    /// The snapshot stays.
    Unreadable(String),
}

impl Expiry {
    pub fn of(snapshot: &Snapshot) -> Self {
        let (Some(text), Some(created)) = (&snapshot.spec.ttl, &snapshot.metadata.creation_timestamp) else {
            return Self::Never;
        };
        match duration::parse_ttl(text) {
            Ok(ttl) => Self::At(SystemTime::from(created.0) + ttl),
            Err(problem) => {
                Self::Unreadable(format!("ttl {:?} {problem}", String::from_iter(text.chars().take(MAX_QUOTED))))
            }
        }
    }

    pub fn left(&self, now: SystemTime) -> Option<Duration> {
        let Self::At(time) = self else { return None };
        Some(time.duration_since(now).unwrap_or_default())
    }

    /// For `status.expires`.
    pub fn text(&self) -> Option<String> {
        match self {
            Self::Never => None,
            Self::At(time) => Some(humantime::format_rfc3339_seconds(*time).to_string()),
            Self::Unreadable(problem) => Some(format!("never: {problem}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn expiry(ttl: Option<&str>) -> Expiry {
        let metadata = json!({"creationTimestamp": "1970-01-02T00:00:00Z"});
        let snapshot = json!({"metadata": metadata, "spec": {"source": {"pod": "p"}, "ttl": ttl}});
        Expiry::of(&serde_json::from_value(snapshot).unwrap())
    }

    #[test]
    fn a_ttl_counts_from_the_creation() {
        let (expiry, hour) = (expiry(Some("1h 30M")), Duration::from_secs(3600));
        assert_eq!(expiry.text().unwrap(), "1970-01-02T01:30:00Z");
        assert_eq!(expiry.left(SystemTime::UNIX_EPOCH + 25 * hour), Some(hour / 2));
        assert_eq!(expiry.left(SystemTime::UNIX_EPOCH + 26 * hour), Some(Duration::ZERO));
    }

    #[test]
    fn a_bad_or_missing_ttl_never_runs_out() {
        for ttl in [None, Some(""), Some("0"), Some("1M"), Some(&*"x".repeat(5000))] {
            assert_eq!(expiry(ttl).left(SystemTime::now()), None);
            assert_eq!(expiry(ttl).text().is_some_and(|it| it.starts_with("never") && it.len() < 200), ttl.is_some());
        }
    }
}
