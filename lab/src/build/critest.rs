//! Upstream's critest, and stand-ins for the images that it pulls.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;
use tiffin_image::{Blob, Image};

use super::{debian, tools};
use crate::cache;
use crate::process::{Run, cmd};

const MODULE: &str = "sigs.k8s.io/cri-tools@v1.34.0";

/// Debian builds busybox without `ipcs` and `pgrep`.
const SCRIPTS: [(&str, &str); 3] = [
    ("bin/ipcs", "#!/bin/sh\nexec cat /proc/sysvipc/shm\n"),
    ("bin/pgrep", "#!/bin/sh\nexec pidof \"$@\"\n"),
    ("bin/nginx", include_str!("critest/nginx.sh")),
];
const EFFECTIVE_UID: &str = include_str!("critest/effective-uid.c");
const USERS: &str = "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\nuser:x:1000:1000::/:/bin/sh\n";
const GROUPS: &str = "root:x:0:\nnogroup:x:65534:\nuser:x:1000:\npredefined:x:50000:user\n";

pub fn program() -> Result<PathBuf> {
    let directory = cache::product("critest", &[MODULE], |out| {
        tools::go_test(&tools::go_source(MODULE)?, "./cmd/critest", &out.join("critest"))
    })?;
    Ok(directory.join("critest"))
}

/// Every image by its name in a registry. All have the same single layer.
pub fn images() -> Result<Vec<(String, Image)>> {
    let base = Image::scratch().layer(Blob::directory(&root()?.join("tree"))?).set("Cmd", ["sh"]);
    let running = |command: &[&str]| base.clone().set("Cmd", command);
    let user = |user: &str| base.clone().set("User", user);
    // critest removes an image by its id, which would take any equal one with it.
    let distinct = |name: &str| base.clone().set("Labels", json!({"name": name}));

    let kubernetes = [
        ("busybox:1.29-2", base.clone()),
        ("httpd:2.4.39-4", running(&["sh", "-c", "echo httpd is starting; exec httpd -f -h /var/www"])),
        ("nginx:1.14-2", running(&["nginx", "80", "master process"])),
        ("nonewprivs:1.3", running(&["effective-uid"])),
    ];
    let configured = [
        ("hostnet-nginx-amd64", running(&["nginx", "12003"])),
        ("test-image-predefined-group", user("1000")),
        ("test-image-user-uid", user("1002")),
        ("test-image-user-uid-group", user("1003:1004")),
        ("test-image-user-username", user("www-data")),
        ("test-image-user-username-group", user("www-data:1004")),
    ];
    let one_image = ["test-image-tags:1", "test-image-tags:2", "test-image-tags:3"].map(|it| (it, distinct("tags")));
    let others = "test-image-1 test-image-2 test-image-3 test-image-latest test-image-tag:test test-image-tag:all";
    let cri_tools = configured.into_iter().chain(one_image).chain(others.split(' ').map(|it| (it, distinct(it))));

    let kubernetes = kubernetes.into_iter().map(|(name, image)| (format!("e2e-test-images/{name}"), image));
    Ok(kubernetes.chain(cri_tools.map(|(name, image)| (format!("k8s-staging-cri-tools/{name}"), image))).collect())
}

fn root() -> Result<PathBuf> {
    let inputs = [include_str!("critest.rs"), EFFECTIVE_UID, &format!("{SCRIPTS:?}")];
    cache::product("critest-root", &inputs, |out| {
        let (package, tree) = (out.join("package"), out.join("tree"));
        // Not the static build, whose shell runs its own commands even where critest has masked them.
        debian::extract("busybox", &package)?;
        install_busybox(&package.join("usr"), &tree)?;
        for (path, text) in [("etc/passwd", USERS), ("etc/group", GROUPS), ("var/www/index.html", "hello\n")] {
            cache::write(tree.join(path), text)?;
        }
        cmd!("install", "--directory", "--mode=1777", "tmp", "var/run").current_dir(&tree).quietly()?;
        for (path, script) in SCRIPTS {
            cache::write(tree.join(path), script)?;
            fs::set_permissions(tree.join(path), fs::Permissions::from_mode(0o755))?;
        }
        let (source, program) = (out.join("effective-uid.c"), tree.join("bin/effective-uid"));
        cache::write(&source, EFFECTIVE_UID)?;
        cmd!("cc", "-o", program, source).quietly()?;
        fs::set_permissions(program, fs::Permissions::from_mode(0o4755))?;
        Ok(fs::remove_dir_all(package)?)
    })
}

/// With hard links, so that masking one command leaves the others.
fn install_busybox(usr: &Path, tree: &Path) -> Result<()> {
    let libraries = usr.join("lib/x86_64-linux-gnu");
    cmd!("install", "-Dt", tree.join("bin"), usr.join("bin/busybox")).quietly()?;
    cmd!("install", "-Dt", tree.join("lib"), "libc.so.6", "libresolv.so.2").current_dir(&libraries).quietly()?;
    cmd!("install", "-Dt", tree.join("lib64"), libraries.join("ld-linux-x86-64.so.2")).quietly()?;
    for applet in cmd!("chroot", tree, "/bin/busybox", "--list").read()?.lines().filter(|&name| name != "busybox") {
        fs::hard_link(tree.join("bin/busybox"), tree.join("bin").join(applet))?;
    }
    Ok(())
}
