//! Annotation keys, and what passes for a mistyped one.

use strsim::osa_distance as distance;

const DOMAIN: &str = "tiffin.dev";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    ForkFrom,
    RestoreFrom,
    Forkable,
    Capabilities,
    ShareVolumes,
    Suspend,
    ServeSdk,
}

impl Key {
    pub const ALL: [Self; 7] = [
        Self::ForkFrom,
        Self::RestoreFrom,
        Self::Forkable,
        Self::Capabilities,
        Self::ShareVolumes,
        Self::Suspend,
        Self::ServeSdk,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::ForkFrom => "tiffin.dev/fork-from",
            Self::RestoreFrom => "tiffin.dev/restore-from",
            Self::Forkable => "tiffin.dev/forkable",
            Self::Capabilities => "tiffin.dev/capabilities",
            Self::ShareVolumes => "tiffin.dev/share-volumes",
            Self::Suspend => "tiffin.dev/suspend",
            Self::ServeSdk => "tiffin.dev/serve-sdk",
        }
    }

    /// The key nearest to `text`, unless `text` looks like another project's.
    pub fn meant_by(text: &str) -> Option<Self> {
        let text = text.trim().to_lowercase();
        let (domain, name) = text.split_once('/').unwrap_or_default();
        let nearest = Self::ALL.into_iter().min_by_key(|key| distance(key.as_str(), &text))?;
        let near_domain = distance(domain, DOMAIN) <= 2 || domain.split('.').any(|part| distance(part, "tiffin") <= 1);
        let near_name = Self::ALL.iter().any(|key| distance(&key.as_str()[DOMAIN.len() + 1..], name) <= 2);
        (domain == DOMAIN || near_domain && near_name || distance(nearest.as_str(), &text) <= 2).then_some(nearest)
    }
}

impl std::fmt::Display for Key {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_misses_are_recognised() {
        let typos = "tifin.dev/fork-from Tiffin.dev/fork-from tiffin.io/fork-from tiffin/fork-from tiffin.dev.fork-from \
                     tiffin.dev/forkFrom tiffin.dev/fork_from tifin.io/fork-form pod.tiffin.dev/fork-from";
        for typo in typos.split_whitespace() {
            assert_eq!(Key::meant_by(typo), Some(Key::ForkFrom), "{typo}");
        }
    }

    #[test]
    fn other_projects_keys_are_left_alone() {
        for key in ["example.com/capabilities", "kubernetes.io/config.source", "tiffin.example.com/owner", "note", ""] {
            assert_eq!(Key::meant_by(key), None, "{key}");
        }
    }

    #[test]
    fn no_single_slip_goes_unnoticed() {
        let mut rng = fastrand::Rng::with_seed(1);
        for key in Key::ALL.into_iter().cycle().take(3000) {
            let mut text: Vec<char> = key.as_str().chars().collect();
            let at = rng.usize(..text.len() - 1);
            match rng.u8(..4) {
                0 => text.insert(at, rng.alphanumeric()),
                1 => text[at] = rng.char(..),
                2 => text.swap(at, at + 1),
                _ => drop(text.remove(at)),
            }
            assert_eq!(Key::meant_by(&String::from_iter(&text)), Some(key), "{text:?}");
        }
    }
}
