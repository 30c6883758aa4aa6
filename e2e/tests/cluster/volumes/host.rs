//! The volumes that stay on the node: persistent volumes, raw disks and hostPath.

use anyhow::{Result, ensure};
use serde_json::json;
use tiffin_e2e::{Namespace, Pod, check_each, eventually, node, scenario, short_or_long};

use super::store::Store;
use super::{as_user, spec};
use crate::subject::Subject;

const SHARE_VOLUMES: &str = "tiffin.dev/share-volumes";

#[test]
fn v4_s9_e6_a_user_works_on_persistent_volumes_and_host_paths() -> Result<()> {
    scenario("host-volumes", |namespace| {
        let store = Store::create(
            namespace,
            "mkdir -p data/part fixed canary; mkdir -m 777 open open/late; install -m 666 /dev/null single
            echo fixed >fixed/note; echo secret >canary/note; chmod -R a+w canary",
        )?;
        let canary = store.fingerprint("canary")?;
        let volumes = json!([
            store.claim("data", "Filesystem")?,
            store.host_path("open", "open"),
            store.host_path("single", "single"),
            store.host_path("fixed", "fixed"),
            {"name": "inner", "emptyDir": {}},
        ]);
        let mounts = json!([
            {"name": "data", "mountPath": "/data"},
            {"name": "data", "mountPath": "/part", "subPath": "part"},
            {"name": "data", "mountPath": "/view", "readOnly": true},
            {"name": "inner", "mountPath": "/data/inner"},
            {"name": "open", "mountPath": "/open"},
            {"name": "open", "mountPath": "/following", "mountPropagation": "HostToContainer"},
            {"name": "single", "mountPath": "/etc/single"},
            {"name": "fixed", "mountPath": "/fixed", "readOnly": true},
        ]);
        let spec = as_user(spec("pod", volumes, mounts)).annotate(SHARE_VOLUMES, "data,open,single");
        let pods = namespace.start_each_way(spec)?;
        check_each(&pods, works_on_its_volumes)?;
        assert_eq!(store.sh("cat single")?, "pod-runc\npod\npod-fork");
        let on_the_node =
            "stat -c '%u:%g %a' data/*/note open/*/note | uniq -c | xargs; cut -c-6 data/*/map | uniq -c | xargs";
        assert_eq!(store.sh(on_the_node)?, "3 1000:2000 644 3 1000:1001 644\n3 mapped");
        assert_eq!(store.sh("ls -A data/inner")?, "");

        store.sh("echo and the node >>single; mount -t tmpfs late open/late; touch open/late/file")?;
        check_each(&pods, sees_the_others_and_the_node)?;
        check_each(&pods, |pod| follows_no_link_to_the_node(pod, &store))?;
        keeps_open_files_through_a_fork(namespace, &store, &pods[1])?;
        if short_or_long(false, true) {
            moves_open_files_to_another_claim(namespace, &store, &pods[1])?;
        }

        // The directory that a subPath has mounted becomes a link, before the kubelet and the shims clean up.
        pods[1].py("os.rename('/data/part', '/data/moved'), os.symlink(canary, '/data/part')")?;
        check_each(&pods, |pod| pod.py("write('/part/note', me)").map(drop))?;
        assert_eq!(store.sh("cat data/moved/note")?, "pod-fork");

        namespace.empty()?;
        assert_eq!(store.fingerprint("canary")?, canary);
        assert_eq!(store.sh("cat data/pod/note")?, "pod", "a volume outlives its pods");
        Ok(())
    })
}

fn works_on_its_volumes(pod: &Pod) -> Result<()> {
    pod.py("me = socket.gethostname()
for top in ['/data', '/open']:
    os.mkdir(f'{top}/{me}')
    write(f'{top}/{me}/draft', me)
    os.rename(f'{top}/{me}/draft', f'{top}/{me}/note')
write(f'/part/{me}', me), write('/data/inner/own', me, 'x'), write('/etc/single', me + '\\n', 'a')")?;
    assert_eq!(pod.py("{read(path) for path in [f'/view/{me}/note', f'/data/part/{me}']} == {me}")?, "True");
    assert_eq!(pod.py("access(f'/data/{me}'), access(f'/open/{me}')")?, "('1000:2000 2755', '1000:1001 755')");
    assert_eq!(
        pod.py("{outcome(write, path, '') for path in ['/view/new', '/fixed/new']}, read('/fixed/note')")?,
        "({'EROFS'}, 'fixed')"
    );
    assert_eq!(pod.py("write_by_mapping(f'/data/{me}/map')")?, "(1024, 0)");
    assert_eq!(pod.py("count_in_sqlite(f'/data/{me}/base')")?, "(1000, 'ok')");
    pod.py("large = os.urandom(1000).hex() * 1600\nwrite(f'/data/{me}/large', large)")?;
    assert_eq!(pod.py("read(f'/view/{me}/large') == large")?, "True");
    let program = "write(f'/data/{me}/run', '#!/bin/sh\\nexit 7'), os.chmod(f'/data/{me}/run', 0o755)";
    assert_eq!(pod.py(&format!("({program}, os.spawnl(os.P_WAIT, f'/data/{{me}}/run', 'run'))[-1]"))?, "7");
    Ok(())
}

fn sees_the_others_and_the_node(pod: &Pod) -> Result<()> {
    assert_eq!(pod.py("sorted(os.listdir('/part'))")?, "['pod', 'pod-fork', 'pod-runc']");
    assert_eq!(pod.py("os.listdir('/open/late'), os.listdir('/following/late')")?, "([], ['file'])");
    eventually("the single file to change", || {
        ensure!(pod.py("read('/etc/single')")? == "pod-runc\npod\npod-fork\nand the node");
        Ok(())
    })
}

fn keeps_open_files_through_a_fork(namespace: &Namespace, store: &Store, source: &Pod) -> Result<()> {
    source.py("os.chdir('/data/pod')\nheld = [open(name, 'w+b', buffering=0) for name in 'abc']\nfor file in held: file.write(b'one ')")?;
    store.sh("cd data/pod; rm b; printf other >next; mv next c")?;

    let refused = namespace.submit(source.spec.fork("refused").annotate(SHARE_VOLUMES, "open,single"))?;
    let event = refused.event(SHARE_VOLUMES)?;
    assert!(event.contains("\"data\""), "{event}");
    refused.delete()?;

    let clone = namespace.start(source.spec.fork("sharing").annotate(SHARE_VOLUMES, " data, open ,single"))?;
    assert_eq!(clone.py("[outcome(file.write, b'two') for file in held]")?, "['done', 'ESTALE', 'ESTALE']");
    assert_eq!(clone.py("read('a'), read('c')")?, "('one two', 'other')");
    assert_eq!(source.py("[os.pread(file.fileno(), 4, 0) for file in held]")?, "[b'one ', b'one ', b'one ']");
    assert_eq!(store.sh("cat data/pod/a")?, "one two");
    Ok(())
}

fn moves_open_files_to_another_claim(namespace: &Namespace, store: &Store, source: &Pod) -> Result<()> {
    store.sh("cp -a data copy; touch copy/part/copied")?;
    let mut spec = source.spec.fork("copied").annotate(SHARE_VOLUMES, "data,open,single");
    spec.0["spec"]["volumes"][0] = store.claim("copy", "Filesystem")?;
    spec.0["spec"]["volumes"][0]["name"] = "data".into();
    let clone = namespace.start(spec)?;
    assert_eq!(clone.py("[outcome(file.write, b'new') for file in held[:2]]")?, "['done', 'ESTALE']");
    assert_eq!(clone.py("read('a'), read('/part/copied'), read('/data/inner/own')")?, "('one new', '', 'pod')");
    assert_eq!(store.sh("cat copy/pod/a data/pod/a")?, "one newone two");
    Ok(())
}

fn follows_no_link_to_the_node(pod: &Pod, store: &Store) -> Result<()> {
    pod.py(&format!("canary = '{}/canary'", store.path))?;
    pod.py("os.symlink(canary, f'/data/{me}/far'), os.symlink('../../canary', f'/data/{me}/near')")?;
    assert_eq!(pod.py("{outcome(write, f'/data/{me}/{link}/note', '') for link in ['far', 'near']}")?, "{'ENOENT'}");
    Ok(())
}

#[test]
fn v2_v5_root_in_the_guest_gets_no_more_than_its_spec_grants() -> Result<()> {
    scenario("root-volumes", |namespace| {
        let files = short_or_long(5000, 200_000);
        let store = Store::create(
            namespace,
            &format!(
                "mkdir fixed many; echo fixed >fixed/note; mount -t tmpfs -o nr_inodes=0 many many
                (cd many; seq {files} | xargs touch)
                truncate -s 16M image; printf label | dd of=image conv=notrunc status=none
                ln -s $(losetup --find --show image) disk"
            ),
        )?;
        let before = store.fingerprint("fixed")?;
        let volumes =
            json!([store.host_path("fixed", "fixed"), store.host_path("many", "many"), store.claim("disk", "Block")?]);
        let mounts = json!([
            {"name": "fixed", "mountPath": "/fixed", "readOnly": true},
            {"name": "many", "mountPath": "/many", "readOnly": true},
        ]);
        let spec = spec("pod", volumes, mounts)
            .with_main("volumeDevices", json!([{"name": "disk", "devicePath": "/dev/raw"}]))
            .with_main("securityContext", json!({"capabilities": {"add": ["SYS_ADMIN"]}}))
            .annotate(SHARE_VOLUMES, "disk");
        let pods = namespace.start_each_way(spec)?;
        check_each(&pods, uses_the_raw_disk)?;
        assert_eq!(store.sh("tr -d '\\0' <image")?, "labelpodpod-forkpod-runc");

        // Under runc, this capability is enough to write to the node's files.
        check_each(&pods[1..], cannot_write_by_mounting_again)?;
        assert_eq!(store.fingerprint("fixed")?, before);
        lists_them_all(&pods[0], files)?;
        check_each(&pods[1..], |pod| lists_without_descriptors(pod, files))?;
        namespace.empty()
    })
}

fn uses_the_raw_disk(pod: &Pod) -> Result<()> {
    pod.py("disk = os.open('/dev/raw', os.O_RDWR)")?;
    assert_eq!(pod.py("os.pread(disk, 5, 0), os.lseek(disk, 0, os.SEEK_END) >> 20")?, "(b'label', 16)");
    // Each has a cache of its own, so each writes to a page of its own.
    pod.py("me = socket.gethostname().encode()\nos.pwrite(disk, me, sum(me) << 12), os.fsync(disk)").map(drop)
}

fn cannot_write_by_mounting_again(pod: &Pod) -> Result<()> {
    pod.py("remount_bind = 0x1020\nmount('', '/fixed', '', remount_bind)\nmount('shares', '/mnt', 'virtiofs', 0)")?;
    pod.py(
        "places = ['/fixed'] + [f'/mnt/{name}' for name in os.listdir('/mnt') if os.path.exists(f'/mnt/{name}/note')]",
    )?;
    assert_eq!(pod.py("[os.statvfs(place).f_flag & os.ST_RDONLY for place in places]")?, "[0, 0]", "the guest lets it");
    let changes =
        "[(write, 'note', ''), (write, 'new', ''), (os.remove, 'note'), (os.chmod, 'note', 0), (os.mkdir, 'new')]";
    let outcomes =
        format!("{{outcome(do, f'{{place}}/{{name}}', *more) for place in places for do, name, *more in {changes}}}");
    assert_eq!(pod.py(&outcomes)?, "{'EROFS'}");
    Ok(())
}

fn lists_them_all(pod: &Pod, files: usize) -> Result<()> {
    assert_eq!(pod.sh("find /many -type f | wc -l")?, files.to_string());
    Ok(())
}

fn lists_without_descriptors(pod: &Pod, files: usize) -> Result<()> {
    let in_pod =
        format!("pgrep -x tiffin-files | grep -Fx \"$(find {} -name cgroup.procs -exec cat {{}} +)\"", pod.cgroup()?);
    let server = node::sh(&format!("pid=$({in_pod}); prlimit --pid $pid --nofile=4096; echo $pid"))?;
    lists_them_all(pod, files)?;
    let descriptors: usize = node::sh(&format!("ls /proc/{server}/fd | wc -l"))?.parse()?;
    assert!(descriptors < 16, "the server holds {descriptors} descriptors");
    assert_eq!(pod.sh("cat /many/1 /fixed/note")?, "fixed");
    Ok(())
}
