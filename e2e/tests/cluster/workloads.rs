//! What agents do in a sandbox, under runc, under tiffin and in a fork.
//!
//! `hack/test` builds a large image only if it is to run a test here that has the image's name in its own.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use serde_json::json;
use tempfile::TempDir;
use tiffin_e2e::{IDLE, Namespace, PYTHON, Spec, check_each, node, scenario};

use crate::images::published::{Published, lab_image, output, registry};

/// Serves a directory over HTTP, in the lab's network.
struct Site {
    url: String,
    server: Child,
    _files: TempDir,
}

impl Site {
    /// The script makes the files.
    fn serve(script: &str) -> Result<Self> {
        let (files, address) = (TempDir::new()?, std::env::var("TIFFIN_LAB_IPV4")?);
        output(Command::new("sh").args(["-ec", script]).current_dir(&files))?;
        let mut server = Command::new("python3");
        server.args(["-um", "http.server", "--bind", &address, "0"]).current_dir(&files);
        let mut server = server.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let mut greeting = String::new();
        BufReader::new(server.stdout.as_mut().context("the output is not piped")?).read_line(&mut greeting)?;
        let url = greeting.split(['(', ')']).nth(1).context("the server did not start")?.trim_end_matches('/').into();
        Ok(Self { url, server, _files: files })
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let _ = self.server.kill().and_then(|()| self.server.wait());
    }
}

/// Runs each script in each way, and compares what it prints.
fn expect(namespace: &Namespace, spec: Spec, jobs: &[(&str, &str)]) -> Result<()> {
    let pods = namespace.start_each_way(spec.annotate("tiffin.dev/capabilities", "unrestricted"))?;
    check_each(&pods, |pod| {
        for &(script, expected) in jobs {
            assert_eq!(pod.sh(&format!("cd /tmp; {script}"))?, expected, "{script}");
        }
        Ok(())
    })
}

fn privileged(spec: Spec) -> Spec {
    spec.with_main("securityContext", json!({"privileged": true}))
}

#[test]
fn git_clones_and_commits_and_two_processes_share_a_sqlite_database() -> Result<()> {
    let commit = "git -c user.name=test -c user.email=test@lab.test commit -qm";
    let site = Site::serve(&format!(
        "git init -qb main work; cd work; seq 20000 >numbers; ln -s numbers link; git add .; {commit} first
        git gc -q; git clone -q --bare . ../project.git; git -C ../project.git update-server-info"
    ))?;
    let git = format!(
        "git clone -q {}/project.git; cd project; tail -n 1 link
        echo more >>numbers; {commit} second numbers; git fsck; git status --short; git log --format=%s",
        site.url
    );
    let sqlite = format!("python3 -S - <<'END'\n{}END", include_str!("workloads/ledger.py"));
    scenario("git-sqlite", |namespace| {
        let spec = Spec::idle("agent").with_main("image", PYTHON);
        expect(namespace, spec, &[(&git, "20000\nsecond\nfirst"), (&sqlite, "wal 2 100 ok")])
    })
}

#[test]
#[ignore = "long"]
fn the_toolchain_installs_with_pip_and_compiles_c() -> Result<()> {
    let site = Site::serve(
        r#"info=greeter-1.0.dist-info; mkdir -p simple/greeter $info
        echo 'def main(): print("hello from pip")' >greeter.py
        printf 'Metadata-Version: 2.1\nName: greeter\nVersion: 1.0\n' >$info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >$info/WHEEL
        printf '[console_scripts]\ngreet = greeter:main\n' >$info/entry_points.txt
        touch $info/RECORD
        python3 -m zipfile --create simple/greeter/greeter-1.0-py3-none-any.whl greeter.py $info"#,
    )?;
    let pip = format!(
        "pip install -q --break-system-packages --index-url {}/simple --trusted-host {} greeter; greet",
        site.url,
        site.url.trim_start_matches("http://")
    );
    let compile = r#"cat >root.c <<'END'
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **words) { printf("%g\n", sqrt(atof(words[count - 1]))); }
END
        gcc -O2 -Wall -Werror -o root root.c -lm; ./root 1764"#;
    scenario("toolchain", |namespace| {
        let image = Published::new(namespace, "latest", &lab_image("toolchain")?)?;
        expect(namespace, image.idle("agent"), &[(&pip, "hello from pip"), (compile, "42")])
    })
}

#[test]
#[ignore = "long"]
fn the_toolchain_mounts_fuse_and_a_fork_keeps_the_mount() -> Result<()> {
    let mount = format!(
        "mkdir /back /front; bindfs --force-user=1000 /back /front; echo before >/front/note; >/mounted; {IDLE}"
    );
    let check = "echo after >>/front/note; cat /back/note; stat -c %u /front/note /back/note
        grep ' /front ' /proc/mounts | cut -d ' ' -f 3; fusermount3 -u /front; ls /front";
    scenario("fuse", |namespace| {
        let image = Published::new(namespace, "latest", &lab_image("toolchain")?)?;
        let mounted = json!({"command": ["test", "-e", "/mounted"]});
        let probe = json!({"exec": mounted, "periodSeconds": 2, "timeoutSeconds": 30, "failureThreshold": 100});
        let spec = privileged(image.pod("agent", &mount)).with_main("startupProbe", probe);
        expect(namespace, spec, &[(check, "before\nafter\n1000\n0\nfuse")])
    })
}

#[test]
#[ignore = "long"]
fn headless_chromium_runs_a_pages_script() -> Result<()> {
    let site = Site::serve(
        r#"echo '<p id="answer"></p><script src="answer.js"></script>' >index.html
        echo 'answer.textContent = `${6 * 7} ${answer.offsetWidth > 0}`' >answer.js"#,
    )?;
    let browse =
        format!("chromium-headless-shell --no-sandbox --disable-gpu --dump-dom {} | grep -o '<p.*</p>'", site.url);
    scenario("chromium", |namespace| {
        let image = Published::new(namespace, "latest", &lab_image("chromium")?)?;
        expect(namespace, image.idle("agent"), &[(&browse, r#"<p id="answer">42 true</p>"#)])
    })
}

#[test]
#[ignore = "long"]
fn podman_runs_a_container_on_a_bridge_in_a_privileged_pod() -> Result<()> {
    let site = Site::serve("echo outside >index.html")?;
    scenario("podman", |namespace| {
        let inner = format!("{}/inner", namespace.name());
        lab_image("busybox")?.push(&registry()?, &inner)?;
        // The inner container fetches a page through the bridge's NAT, and serves it on a published port.
        let serve = format!("wget -q {}/index.html; cat /sys/fs/cgroup/memory.max >>index.html; httpd -f", site.url);
        let run = format!(
            "podman --cgroup-manager=cgroupfs --events-backend=none run -qd --tls-verify=false --network=bridge \
                --publish=8080:80 --memory=64m --workdir=/tmp {}/{inner} sh -ec '{serve}' >/dev/null
            curl -sSf --retry 60 --retry-delay 1 --retry-all-errors http://$(hostname -I | cut -d ' ' -f 1):8080
            podman --cgroup-manager=cgroupfs --events-backend=none rm --all --force --time=0 >/dev/null",
            registry()?
        );
        // An overlay cannot be the upper layer of another, so the engine's storage needs a volume.
        let image = lab_image("podman")?.set("Volumes", json!({"/var/lib/containers": {}}));
        let image = Published::new(namespace, "latest", &image)?;
        expect(namespace, privileged(image.idle("agent")), &[(&run, "outside\n67108864")])?;
        // Under runc, a privileged pod's engine works in the node's own cgroups.
        node::sh("find /sys/fs/cgroup/libpod_parent -depth -type d -delete").map(drop)
    })
}
