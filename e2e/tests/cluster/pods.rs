//! A pod that is no clone.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::Result;
use serde_json::json;
use tiffin_e2e::{BUSYBOX, PATIENCE, Spec, container, eventually, node, scenario};

#[test]
fn a_pod_runs_on_its_own_kernel_and_behaves_like_any_other() -> Result<()> {
    scenario("pod", |namespace| {
        let polite = "trap 'echo bye; exit 7' TERM; echo hello >/tmp/index.html; httpd -h /tmp
                      echo out; echo err >&2; sleep 86400 & wait";
        let containers = [("main", polite), ("deaf", "exec sleep 86400")]
            .map(|(name, script)| container(name, BUSYBOX, &["sh", "-c", script]));
        let spec = Spec::idle("plain").with("containers", json!(containers)).with("terminationGracePeriodSeconds", 5);
        let pod = namespace.start(spec)?;
        assert!(pod.await_log("err")?.contains("out"));

        let boot = "cat /proc/sys/kernel/random/boot_id";
        assert_ne!(pod.sh(boot)?, node::sh(boot)?);
        let outcome = pod.exec("main", &["sh", "-c", "wc -c; hostname >&2; exit 3"], "abc")?;
        assert_eq!((outcome.code, outcome.stdout.trim()), (Some(3), "3"));
        assert!(outcome.stderr.starts_with("plain\n"), "{outcome:?}");
        assert_eq!(pod.exec("main", &["sh", "-c", "kill -9 $$"], "")?.code, Some(137));

        assert_eq!(pod.ips.len(), 2);
        for &ip in &pod.ips {
            let (mut stream, mut page) = (TcpStream::connect((ip, 80))?, String::new());
            stream.set_read_timeout(Some(PATIENCE))?;
            stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
            stream.read_to_string(&mut page)?;
            assert!(page.ends_with("hello\n"), "{page}");
        }

        pod.stop()?;
        assert_eq!(pod.await_end_of("main")?["exitCode"], 7);
        assert_eq!(pod.await_end_of("deaf")?["exitCode"], 137);
        assert!(pod.logs("main")?.ends_with("bye"));
        Ok(())
    })
}

#[test]
fn the_example_clone_counts_on_from_its_source() -> Result<()> {
    scenario("example", |namespace| {
        let start = |file: &str| {
            let path = format!("{}/../examples/{file}", env!("CARGO_MANIFEST_DIR"));
            let manifest = namespace.kubectl(&["create", "--dry-run=client", "-o=json", "-f", &path])?;
            namespace.start(Spec(serde_json::from_str(&manifest)?))
        };
        start("source.yaml")?.await_log("counter 2")?;
        let clone = start("clone.yaml")?;
        let count: u32 = eventually("the clone to count", || {
            let logs = clone.logs("main")?;
            Ok(logs.lines().find_map(|line| line.strip_prefix("counter-clone ")).unwrap_or_default().parse()?)
        })?;
        assert!(count > 2, "the clone began at {count}");
        Ok(())
    })
}
