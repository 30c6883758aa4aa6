//! What the user sees: results on the standard output, and all else on the standard error.

use std::cell::RefCell;
use std::io::{IsTerminal, Write, stderr, stdout};

use anyhow::Result;
use kube::ResourceExt;
use serde::Serialize;

use crate::session::Kind;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
    Name,
}

pub struct Screen {
    pub format: Option<Format>,
    activity: RefCell<String>,
}

impl Screen {
    pub fn new(format: Option<Format>) -> Self {
        Self { format, activity: RefCell::new("waiting for the API server".into()) }
    }

    /// Only a terminal shows it, but the error for a timeout names it too.
    pub fn progress(&self, activity: String) {
        if self.activity.replace(activity.clone()) != activity {
            redraw(&printable(&activity));
        }
    }

    pub fn activity(&self) -> String {
        self.activity.borrow().clone()
    }

    pub fn clear(&self) {
        redraw("");
    }

    pub fn warn(&self, text: &str) {
        self.note(&format!("warning: {text}"));
    }

    pub fn note(&self, text: &str) {
        self.clear();
        let _ = writeln!(stderr(), "{}", printable(text));
    }

    /// Prints an object as kubectl would, after `what` has happened to it.
    pub fn result<K: Kind>(&self, object: &K, what: &str) -> Result<()> {
        let name = qualified_name(object);
        self.print(object, &name, &format!("{name} {what}"))
    }

    /// Prints one of these, as `--output` asks.
    pub fn print(&self, data: &impl Serialize, names: &str, text: &str) -> Result<()> {
        let output = match self.format {
            Some(Format::Json) => serde_json::to_string_pretty(data)? + "\n",
            Some(Format::Yaml) => serde_saphyr::to_string(data)?,
            Some(Format::Name) => names.lines().map(|name| format!("{name}\n")).collect(),
            None => text.lines().map(|line| printable(line) + "\n").collect(),
        };
        self.clear();
        match stdout().write_all(output.as_bytes()) {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
            written => Ok(written?),
        }
    }
}

pub fn qualified_name<K: Kind>(object: &K) -> String {
    let kind = format!("{}.{}", K::kind(&()).to_lowercase(), K::group(&()));
    format!("{}/{}", kind.trim_end_matches('.'), object.name_any())
}

/// An error and its causes in one line, with the API server's own words.
pub fn explain(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        if let Some(kube::Error::Api(status)) = cause.downcast_ref() {
            parts.push(status.message.clone());
            break;
        }
        let text = cause.to_string();
        if !parts.last().is_some_and(|outer: &String| outer.contains(&text)) {
            parts.push(text);
        }
    }
    printable(parts.join(": ").trim_end())
}

/// Keeps the words of a file or a guest from steering the terminal.
fn printable(text: &str) -> String {
    text.chars().map(|it| if it.is_control() { it.escape_default().to_string() } else { it.into() }).collect()
}

/// Line wrap is off meanwhile, or a long line could not be erased.
fn redraw(line: &str) {
    if stderr().is_terminal() {
        let _ = write!(stderr(), "\r\x1b[K\x1b[?7l{line}\x1b[?7h");
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    #[test]
    fn an_error_is_one_harmless_line() {
        let refusal = kube::Error::Api(Status::failure("no \x1b[2J\nway", "Forbidden").boxed());
        assert_eq!(explain(&anyhow::Error::from(refusal).context("cannot")), r"cannot: no \u{1b}[2J\nway");
    }
}
