//! Names of objects, as kubectl prints them and people type them.

use tiffin_api::{duration, plain_name};

pub fn plain(text: &str) -> Result<String, String> {
    plain_name(&text.trim().to_ascii_lowercase()).ok_or("a name has only letters, digits, '-' and '.'".into())
}

pub fn pod(text: &str) -> Result<String, String> {
    of_kind(text, &["pod", "pods", "po"])
}

pub fn snapshot(text: &str) -> Result<String, String> {
    of_kind(text, &["snapshot", "snapshots", "snapshot.tiffin.dev", "snapshots.tiffin.dev"])
}

pub fn sandbox(text: &str) -> Result<String, String> {
    of_kind(text, &["sandbox", "sandboxes", "sandbox.agents.x-k8s.io", "sandboxes.agents.x-k8s.io"])
}

/// It is passed on as it was typed.
pub fn ttl(text: &str) -> Result<String, &'static str> {
    duration::parse_ttl(text).map(|_| text.trim().into())
}

fn of_kind(text: &str, spellings: &[&str]) -> Result<String, String> {
    match text.trim().split_once('/') {
        None => plain(text),
        Some((kind, name)) if spellings.contains(&&*kind.to_ascii_lowercase()) => plain(name),
        Some(_) => Err(format!("must be NAME or {}/NAME; --namespace chooses the namespace", spellings[0])),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_have_its_kind_and_nothing_else() {
        for text in ["web-1", " Web-1\r\n", "pod/web-1", "Pods/web-1"] {
            assert_eq!(pod(text).unwrap(), "web-1");
        }
        assert_eq!(snapshot("snapshot.tiffin.dev/a.b").unwrap(), "a.b");
        for text in ["", "pod/", "snapshot/a", "other/a", "pod/../a", "a?watch=1", "a,b", "a b"] {
            assert!(pod(text).is_err(), "{text:?}");
        }
    }
}
