//! Annotation values. Each is parsed into a type, and anything else is refused.

use std::collections::BTreeMap;

use crate::{Key, gke};

const MAX_NAME: usize = 253;
/// How many characters of a refused value an error repeats.
const MAX_QUOTED: usize = 100;
const NOT_A_POD: &str = "must be the bare name of a pod in the same namespace";
const NOT_A_SNAPSHOT: &str = "must be the bare name of a Snapshot in the same namespace";
const NOT_A_SWITCH: &str = r#"must be "true" or "false""#;
const NOT_VOLUMES: &str = "must be names from the pod's spec.volumes, with commas between them";

#[derive(Debug, thiserror::Error)]
#[error("annotation {key:?} with value {value:?} {problem}")]
pub struct Error {
    key: String,
    value: String,
    problem: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Annotations {
    pub start: Option<Start>,
    /// The snapshot that GKE's annotation names, which comes before `start`.
    pub pod_snapshot: Option<String>,
    pub forkable: bool,
    /// `None` leaves the choice to the Namespace.
    pub capabilities: Option<Capabilities>,
    /// The names of writable volumes that a clone may share with its source.
    pub share_volumes: Vec<String>,
    /// A suspended Sandbox drops its memory.
    pub suspends_cold: bool,
    pub serves_sdk: bool,
}

/// What a pod starts as, if not cold. Each has a valid name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Start {
    Fork(String),
    Restore(String),
}

/// What a pod may reach. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    pub unrestricted: bool,
}

impl Annotations {
    pub fn of_pod(name: &str, all: &BTreeMap<String, String>) -> Result<Self, Error> {
        let pod_snapshot = all.get(gke::SNAPSHOT_NAME).map(|value| {
            plain_name(&clean(value)).ok_or_else(|| Error::new(gke::SNAPSHOT_NAME, value, NOT_A_SNAPSHOT.into()))
        });
        let mut parsed = Self { pod_snapshot: pod_snapshot.transpose()?, forkable: true, ..Self::default() };
        parse_each(all, |key, value| {
            match key {
                Key::ForkFrom if value == name => return Err("names the pod itself".into()),
                Key::ForkFrom | Key::RestoreFrom if parsed.start.is_some() => {
                    return Err(format!("is one too many: a pod has {} or {}", Key::ForkFrom, Key::RestoreFrom));
                }
                Key::ForkFrom => parsed.start = Some(Start::Fork(plain_name(value).ok_or(NOT_A_POD)?)),
                Key::RestoreFrom => parsed.start = Some(Start::Restore(plain_name(value).ok_or(NOT_A_SNAPSHOT)?)),
                Key::Forkable => parsed.forkable = value.parse().map_err(|_| NOT_A_SWITCH)?,
                Key::ServeSdk => parsed.serves_sdk = value.parse().map_err(|_| NOT_A_SWITCH)?,
                Key::Suspend if ["cold", "warm"].contains(&value) => parsed.suspends_cold = value == "cold",
                Key::Suspend => return Err(r#"must be "cold" or "warm""#.into()),
                Key::Capabilities => parsed.capabilities = Some(Capabilities::parse(value)?),
                Key::ShareVolumes => {
                    parsed.share_volumes = items(value).map(plain_name).collect::<Option<_>>().ok_or(NOT_VOLUMES)?
                }
            }
            Ok(())
        })?;
        Ok(parsed)
    }

    /// What the pod starts as, unless its Sandbox has a state.
    pub fn origin(&self) -> Option<Start> {
        self.pod_snapshot.clone().map(Start::Restore).or_else(|| self.start.clone())
    }
}

impl Error {
    fn new(key: &str, value: &str, problem: String) -> Self {
        Self { key: key.into(), value: value.chars().take(MAX_QUOTED).collect(), problem }
    }
}

impl Capabilities {
    pub fn of_namespace<'a>(all: impl IntoIterator<Item = (&'a String, &'a String)>) -> Result<Self, Error> {
        let mut parsed = Self::default();
        parse_each(all, |key, value| match key {
            Key::Capabilities => Self::parse(value).map(|capabilities| parsed = capabilities),
            _ => Err("belongs on a pod".into()),
        })?;
        Ok(parsed)
    }

    fn parse(list: &str) -> Result<Self, String> {
        let mut parsed = Self::default();
        for name in items(list) {
            match name {
                "unrestricted" => parsed.unrestricted = true,
                _ => {
                    return Err(r#"names an unknown capability; the only one is "unrestricted""#.into());
                }
            }
        }
        Ok(parsed)
    }
}

/// Calls `parse` for each of tiffin's annotations, with the value trimmed and in lower case.
fn parse_each<'a>(
    all: impl IntoIterator<Item = (&'a String, &'a String)>,
    mut parse: impl FnMut(Key, &str) -> Result<(), String>,
) -> Result<(), Error> {
    for (text, value) in all {
        let parsed = match Key::meant_by(text) {
            Some(key) if key.as_str() == text => parse(key, &clean(value)),
            Some(key) => Err(format!("is not one that tiffin knows; the nearest is \"{key}\"")),
            None => Ok(()),
        };
        parsed.map_err(|problem| Error::new(text, value, problem))?;
    }
    Ok(())
}

fn clean(value: &str) -> String {
    value.trim().to_ascii_lowercase()
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// A DNS subdomain, as the API server demands of a name.
pub fn plain_name(text: &str) -> Option<String> {
    let is_label = |label: &str| {
        let inner = label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        inner && !label.is_empty() && !label.starts_with('-') && !label.ends_with('-')
    };
    let valid = text.len() <= MAX_NAME && text.split('.').all(is_label);
    valid.then(|| text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(key: impl ToString, value: &str) -> Result<Annotations, String> {
        Annotations::of_pod("me", &[(key.to_string(), value.to_string())].into()).map_err(|error| error.to_string())
    }

    #[test]
    fn the_defaults_are_a_forkable_pod_with_no_source() {
        let defaults = Annotations { forkable: true, ..Annotations::default() };
        assert_eq!(parse("note", "x"), Ok(defaults));
    }

    #[test]
    fn values_work_as_people_type_them() {
        assert_eq!(parse(Key::ForkFrom, " Source-1.a\r\n").unwrap().start, Some(Start::Fork("source-1.a".into())));
        assert_eq!(parse(Key::RestoreFrom, "Golden ").unwrap().start, Some(Start::Restore("golden".into())));
        assert_eq!(parse(Key::ShareVolumes, " Data, cache-1 ,\r\n").unwrap().share_volumes, ["data", "cache-1"]);
        assert_eq!(parse(gke::SNAPSHOT_NAME, " Saved").unwrap().origin(), Some(Start::Restore("saved".into())));
        assert!(
            parse(Key::Suspend, "Cold ").unwrap().suspends_cold && parse(Key::ServeSdk, "TRUE").unwrap().serves_sdk
        );
        assert!(!parse(Key::Forkable, "False\n").unwrap().forkable);
        assert!(parse(Key::Capabilities, " Unrestricted ,\r\n").unwrap().capabilities.unwrap().unrestricted);
        assert_eq!(parse(Key::Capabilities, " ").unwrap().capabilities, Some(Capabilities::default()));
    }

    #[test]
    fn an_error_names_the_key_the_value_and_the_nearest_key() {
        assert_eq!(
            parse("tiffin.dev/fork-form", "a\nb").unwrap_err(),
            r#"annotation "tiffin.dev/fork-form" with value "a\nb" is not one that tiffin knows; the nearest is "tiffin.dev/fork-from""#
        );
        assert!(parse("tiffin.dev/colour", "a").unwrap_err().contains("is not one that tiffin knows"));
        assert!(parse(Key::ForkFrom, "ME").unwrap_err().contains("names the pod itself"));
        assert!(parse(Key::Capabilities, "unrestricted,internet").unwrap_err().contains("unknown capability"));
    }

    #[test]
    fn a_pod_has_one_origin() {
        let ([fork, restore], name) = ([Key::ForkFrom, Key::RestoreFrom].map(|key| key.to_string()), "a".to_owned());
        let error = Annotations::of_pod("me", &[(fork, name.clone()), (restore, name)].into()).unwrap_err();
        assert!(error.to_string().contains("is one too many"));
    }

    #[test]
    fn a_namespace_takes_capabilities_only() {
        let parse = |key: Key, value: &str| Capabilities::of_namespace([(&key.to_string(), &value.to_string())]);
        assert!(parse(Key::Capabilities, "unrestricted").unwrap().unrestricted);
        assert!(parse(Key::Forkable, "false").unwrap_err().to_string().contains("belongs on a pod"));
    }

    #[test]
    fn e8_no_key_takes_a_path_a_flag_or_a_second_line() {
        for key in Key::ALL {
            for value in ["../canary", "x --flag", "--flag", "a\nb", "other/pod", "..", &"a".repeat(5000)] {
                let error = parse(key, value).unwrap_err();
                assert!(error.contains(key.as_str()) && !error.contains('\n') && error.len() < 300, "{error}");
            }
        }
    }

    #[test]
    fn e8_an_accepted_source_is_a_plain_name() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut text = || -> String {
            (0..rng.usize(..6)).filter_map(|_| rng.choice(['a', 'Z', '7', '-', '.', '/', ' ', '\n', 'é'])).collect()
        };
        let accepted: Vec<_> = (0..5000).filter_map(|_| parse(Key::ForkFrom, &text()).ok()?.start).collect();
        assert!(accepted.len() > 100);
        for Start::Fork(name) | Start::Restore(name) in accepted {
            assert!(name.starts_with(['a', 'z', '7']) && name.chars().all(|c| "az7-.".contains(c)), "{name:?}");
        }
    }
}
