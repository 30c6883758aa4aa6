//! The security context: what a container is allowed, as its own processes see it.

use anyhow::Result;
use serde_json::json;
use tiffin_e2e::{IDLE, Pod, Spec, check_together, node, scenario, shell};

/// `can NAME COMMAND` prints the name if the command succeeds.
const PREFACE: &str = r#"can() { if (eval "$2") >/dev/null 2>&1; then printf '%s ' "$1"; fi; }
    rights() { echo $(grep -hE '^(Uid|Gid|Groups|Cap...|NoNewPrivs|Seccomp):' /proc/$1/status); }"#;
const TRIALS: &str = "file=$RANDOM$RANDOM
    can write-root 'touch /tmp/file'
    can write-stdout 'echo >/proc/1/fd/1'
    can make-namespace 'unshare -U true'
    can make-directory 'mkdir /dev/shm/$file.d'
    can set-mode 'touch /dev/shm/$file && chmod 700 /dev/shm/$file'
    can set-uid-bit 'chmod 4700 /dev/shm/$file'
    can set-sysctl 'echo 1 >/proc/sys/net/ipv4/ip_forward'
    can see-firmware 'ls /sys/firmware/* || grep . /proc/timer_list'
    can open-own-null 'mknod /dev/mine c 1 3 && : </dev/mine'
    can open-own-tun 'mknod /dev/my-tun c 10 200 && : </dev/my-tun'
    can open-own-fuse 'mknod /dev/my-fuse c 10 229 && : </dev/my-fuse'
    can open-own-disk 'mknod /dev/my-disk b $(tr : \" \" </sys/block/vda/dev) && : </dev/my-disk'
    can open-devices ': </dev/fuse </dev/net/tun </dev/loop-control'
    can mount 'mount -t tmpfs none /home'
    echo; rights 1; rights $$";

/// What a nested container engine does first.
const DIVIDE_CGROUP: &str = "cd /sys/fs/cgroup$(cut -d: -f3 /proc/1/cgroup); mkdir engine nested
    echo 1 >engine/cgroup.procs; for pid in $(cat cgroup.procs); do echo $pid >engine/cgroup.procs || true; done
    echo +memory +pids >cgroup.subtree_control; echo 10 >nested/pids.max";

fn subject(profile: &str) -> Spec {
    let restricted = json!({
        "runAsUser": 1000, "runAsGroup": 2000, "runAsNonRoot": true, "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]}, "readOnlyRootFilesystem": true, "seccompProfile": {"type": "RuntimeDefault"},
    });
    let ordinary = json!({
        "capabilities": {"add": ["SYS_NICE"], "drop": ["NET_RAW"]},
        "seccompProfile": {"type": "Localhost", "localhostProfile": profile},
    });
    let sysctls = json!([
        {"name": "kernel.shm_rmid_forced", "value": "1"},
        {"name": "net.ipv4.ip_local_port_range", "value": "2000 3000"},
    ]);
    Spec::idle("secured")
        .with("securityContext", json!({"supplementalGroups": [3000], "fsGroup": 4000, "sysctls": sysctls}))
        .with_main("securityContext", restricted)
        .beside(shell("ordinary", IDLE, json!({"securityContext": ordinary})))
        .beside(shell("privileged", IDLE, json!({"securityContext": {"privileged": true}})))
}

/// Gives what the container can do, and its rights.
fn examine(pod: &Pod, container: &str, then: &str) -> Result<Vec<String>> {
    let report = pod.sh_in(container, &format!("{PREFACE}\n{TRIALS}\n{then}"))?;
    let mut lines = Vec::from_iter(report.lines().map(|line| line.trim().to_owned()));
    assert_eq!(lines.remove(1), lines[1], "of the first process and of a command in {container}");
    Ok(lines)
}

fn rights(ids: [u32; 2], groups: &str, capabilities: u64, no_new_privileges: u8, seccomp: u8) -> String {
    let ([uid, gid], none, set) =
        (ids.map(|id| format!("{id} ").repeat(4)), "0".repeat(16), format!("{capabilities:016x}"));
    format!(
        "Uid: {uid}Gid: {gid}Groups: {groups} CapInh: {none} CapPrm: {set} CapEff: {set} CapBnd: {set} \
         CapAmb: {none} NoNewPrivs: {no_new_privileges} Seccomp: {seccomp}"
    )
}

#[test]
fn a_container_has_the_rights_that_its_spec_gives_and_no_others() -> Result<()> {
    scenario("security", |namespace| {
        let is_set_uid = json!({"index": 1, "op": "SCMP_CMP_MASKED_EQ", "value": 0o6000, "valueTwo": 0o4000});
        let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
            {"names": ["mkdir"], "action": "SCMP_ACT_ERRNO"},
            {"names": ["chmod"], "action": "SCMP_ACT_ERRNO", "args": [is_set_uid]},
        ]});
        let (folder, name) = ("/var/lib/kubelet/seccomp", "tiffin-test.json");
        node::sh(&format!("mkdir -p {folder}; echo '{profile}' >{folder}/{name}"))?;

        check_together(&namespace.start_each_way(subject(name))?, |pod| {
            let sysctls = "cd /proc/sys; echo $(cat kernel/shm_rmid_forced net/ipv4/ip_local_port_range) $HOME";
            let restricted = rights([1000, 2000], "2000 3000 4000", 0, 1, 2);
            let allowed = "write-stdout make-directory set-mode set-uid-bit";
            assert_eq!(examine(pod, "main", sysctls)?, [allowed, &restricted, "1 2000 3000 /"]);

            let ordinary = rights([0, 0], "0 3000 4000", 0xa884_05fb, 0, 2);
            let allowed = "write-root write-stdout make-namespace set-mode open-own-null open-own-tun";
            assert_eq!(examine(pod, "ordinary", "echo $HOME")?, [allowed, &ordinary, "/root"]);

            let privileged = rights([0, 0], "0 3000 4000", (1 << 41) - 1, 0, 0);
            let allowed = "write-root write-stdout make-namespace make-directory set-mode set-uid-bit set-sysctl \
                           see-firmware open-own-null open-own-tun open-own-fuse open-own-disk open-devices mount";
            assert_eq!(examine(pod, "privileged", DIVIDE_CGROUP)?, [allowed, &privileged]);
            let on_a_loop = "truncate -s 1M /tmp/disk; loop=$(losetup -f); losetup $loop /tmp/disk; losetup -d $loop";
            assert!(pod.sh_in("privileged", &format!("{on_a_loop}; cat /proc/self/cgroup"))?.ends_with("/engine"));
            Ok(())
        })
    })
}
