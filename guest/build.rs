//! How the agent is linked.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

const LIBRARY: &str = "libseccomp.a";

fn main() {
    find_static_libseccomp();
    // The layout that `text.rs` relies on.
    println!("cargo::rustc-link-arg-bins=-Wl,--no-rosegment,-z,max-page-size=0x200000");
}

/// The guest has no loader, and the binding would link the shared library. So the linker first finds
/// a directory that holds only the static one.
fn find_static_libseccomp() {
    let found = Command::new("cc").arg(format!("-print-file-name={LIBRARY}")).output().expect("a C compiler");
    let library = String::from_utf8(found.stdout).expect("a path");
    let directory = env::var("OUT_DIR").expect("cargo's environment");
    fs::copy(library.trim(), Path::new(&directory).join(LIBRARY)).expect("libseccomp.a, from libseccomp-dev");
    println!("cargo::rustc-link-search=native={directory}");
    println!("cargo::rerun-if-changed={}", library.trim());
}
