//! What a clone has from its source, and what it has of its own.

use std::io::Write;
use std::net::{IpAddr, TcpListener};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use serde_json::json;
use tiffin_e2e::{BUSYBOX, PATIENCE, Pod, Spec, container, eventually, scenario, within};

use crate::canary::lab_addresses;
use crate::subject::{self, Subject};

const STATE: &str = "
secret = os.urandom(16).hex()
paths = ['/note', '/work/note', '/dev/shm/note']
files = [open(path, 'w+b', buffering=0) for path in paths]
for file in files:
    file.write(b'draft-0123')
    file.seek(6)
child = os.posix_spawnp('sleep', ['sleep', '86400'], {})
read = lambda path: open(path).read().strip()
";

#[test]
fn a_clone_goes_on_from_its_source_and_then_its_own_way() -> Result<()> {
    scenario("fork", |namespace| {
        let mount = json!([{"name": "work", "mountPath": "/work"}]);
        let [mut init, mut sidecar] = [
            ("init", "echo ran >>/work/init; echo initialised"),
            ("sidecar", "trap exit TERM; echo ran >>/work/sidecar; sleep 86400 & wait"),
        ]
        .map(|(name, script)| container(name, BUSYBOX, &["sh", "-c", script]));
        (init["volumeMounts"], sidecar["volumeMounts"]) = (mount.clone(), mount.clone());
        sidecar["restartPolicy"] = "Always".into();
        let spec = subject::spec("source")
            .with("automountServiceAccountToken", true)
            .with("initContainers", json!([init, sidecar]))
            .with("volumes", json!([{"name": "work", "emptyDir": {}}]))
            .with_main("volumeMounts", mount);
        let source = subject::start(namespace, spec)?;
        source.py(STATE)?;
        let clone = source.fork("clone")?;

        has_the_sources_state(&source, &clone)?;
        has_an_identity_of_its_own(&source, &clone)?;
        writes_cross_in_neither_direction(&source, &clone)
    })
}

fn has_the_sources_state(source: &Pod, clone: &Pod) -> Result<()> {
    for same in ["secret", "os.getpid()", "read(f'/proc/{child}/stat').split()[21]"] {
        assert_eq!(clone.py(same)?, source.py(same)?, "{same}");
    }
    assert_eq!(clone.py("os.waitpid(child, os.WNOHANG)")?, "(0, 0)");
    assert_eq!(clone.py("[file.read(2) for file in files]")?, "[b'01', b'01', b'01']");
    assert_eq!(source.py("[file.tell() for file in files]")?, "[6, 6, 6]");
    assert_eq!(clone.py("read('/work/init'), read('/work/sidecar')")?, "('ran', 'ran')");
    assert_eq!((source.logs("init")?.as_str(), clone.logs("init")?.as_str()), ("initialised", ""));
    assert_eq!(clone.exec("sidecar", &["cat", "/work/note"], "")?.success()?, "draft-0123");
    Ok(())
}

fn has_an_identity_of_its_own(source: &Pod, clone: &Pod) -> Result<()> {
    for pod in [source, clone] {
        for ip in &pod.ips {
            assert_eq!(ip.py("socket.gethostname(), read('/etc/hostname')")?, format!("('{0}', '{0}')", pod.name()));
        }
        assert_eq!(pod.py("socket.gethostbyname(socket.gethostname())")?, pod.ips[0].to_string(), "from /etc/hosts");
        pod.py("import binascii\ntoken = read('/var/run/secrets/kubernetes.io/serviceaccount/token').split('.')[1]")?;
        let claims = pod.py("binascii.a2b_base64(token.replace('-', '+').replace('_', '/') + '==').decode()")?;
        assert!(claims.contains(&pod.uid), "{claims}");
        pod.py("print('from', socket.gethostname())")?;
    }
    for different in ["read('/sys/class/net/eth0/address')", "os.urandom(16)", "read('/run/tiffin/generation')"] {
        assert_ne!(clone.py(different)?, source.py(different)?, "{different}");
    }
    assert_eq!(clone.await_log("from clone")?, "from clone");
    assert_eq!(source.await_log("from source")?, "serving\nfrom source");
    assert_eq!(clone.sh("echo $HOSTNAME")?, "clone");

    let now = || SystemTime::now().duration_since(UNIX_EPOCH).map(|time| time.as_secs_f64());
    let (before, clock, after) = (now()?, clone.py("time.time()")?.parse::<f64>()?, now()?);
    assert!((before - 1.0..after + 1.0).contains(&clock), "{clock} is not between {before} and {after}");
    Ok(())
}

fn writes_cross_in_neither_direction(source: &Pod, clone: &Pod) -> Result<()> {
    for (pod, offset) in [(source, 0), (clone, 5)] {
        let letter = &pod.name()[..1];
        pod.py(&format!("secret = '{letter}'\nfor file in files: os.pwrite(file.fileno(), b'{letter}', {offset})"))?;
        // What is read next comes from the disk, and not from the guest's cache.
        pod.py(
            "for file in files: os.fsync(file.fileno()); os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)",
        )?;
    }
    let seen = "secret, {read(path) for path in paths}";
    assert_eq!(source.py(seen)?, "('s', {'sraft-0123'})");
    assert_eq!(clone.py(seen)?, "('c', {'draftc0123'})");
    Ok(())
}

const DOWNLOAD: &str = "
received, outcome = 0, 'running'
def download(address):
    global received, outcome
    try:
        stream = socket.create_connection(address)
        while data := stream.recv(65536):
            received += len(data)
        outcome = 'complete'
    except ConnectionError:
        outcome = 'reset'
listener = socket.create_server(('127.0.0.1', 0))
near = socket.create_connection(listener.getsockname())
far, _ = listener.accept()
";

#[test]
fn n3_a_clone_drops_its_sources_address_and_outside_connections() -> Result<()> {
    const HALF: usize = 1 << 20;
    scenario("n3", |namespace| {
        let unrestricted = |spec: Spec| spec.annotate("tiffin.dev/capabilities", "unrestricted");
        let source = subject::start(namespace, unrestricted(subject::spec("source")))?;
        let server = TcpListener::bind((lab_addresses()?[0], 0))?;
        server.set_nonblocking(true)?;
        source.py(DOWNLOAD)?;
        source.py(&format!(
            "spawn(download, (('{}', {}),))",
            server.local_addr()?.ip(),
            server.local_addr()?.port()
        ))?;
        let (mut download, _) = eventually("the download to begin", || Ok(server.accept()?))?;
        download.set_write_timeout(Some(PATIENCE))?;
        download.write_all(&vec![0; HALF])?;

        let clone = namespace.start(unrestricted(source.spec.fork("clone")))?;
        assert_eq!(clone.py("socket.gethostname()")?, "clone");
        let reaches = |pod: &Pod, wanted: &str| {
            let outcome = pod.py("outcome")?;
            ensure!(outcome == wanted, "it is {outcome}");
            Ok(())
        };
        within(Duration::from_secs(2), "the clone's download to be reset", || reaches(&clone, "reset"))?;
        assert_eq!(clone.py("near.send(b'alive'), far.recv(5)")?, "(5, b'alive')");
        let addresses = clone.sh("ip -brief address")?;
        let has = |ip: &IpAddr| addresses.contains(&format!(" {ip}/"));
        assert!(clone.ips.iter().all(has) && !source.ips.iter().any(has), "{addresses}");

        download.write_all(&vec![0; HALF])?;
        drop(download);
        eventually("the source's download to complete", || reaches(&source, "complete"))?;
        assert_eq!(source.py("received")?, (2 * HALF).to_string());
        Ok(())
    })
}
