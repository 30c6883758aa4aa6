//! A pod of two containers, with state in each place that a snapshot could leave out.

use anyhow::Result;
use serde_json::json;
use tiffin_e2e::{IDLE, Pod, Spec, shell};

/// `main` has the only connection that `side` will ever accept, which numbers the lines that it echoes.
pub fn spec(name: &str) -> Spec {
    let client = "mkfifo /tmp/in; until nc 127.0.0.1 7000 <>/tmp/in >/tmp/out; do sleep 0.2; done";
    let server = r#"nc -l -p 7000 -e sh -c 'while read line; do echo "$((n += 1)) $line"; done'"#;
    Spec::shell(name, &format!("({client}) & {IDLE}"))
        .memory_limit("64Mi")
        .with_main("volumeMounts", json!([{"name": "scratch", "mountPath": "/scratch"}]))
        .with("volumes", json!([{"name": "scratch", "emptyDir": {}}]))
        .with("automountServiceAccountToken", true)
        .beside(shell("side", &format!("{server} & {IDLE}"), json!({"resources": {"limits": {"memory": "64Mi"}}})))
}

/// Syncs nothing.
pub fn leave_marks(pod: &Pod) -> Result<()> {
    let notes = "for place in / /scratch /dev/shm; do echo $place >$place/note; done";
    pod.sh(&format!("{}; {notes}", converse("mark"))).map(drop)
}

/// For one use on each pod that has come from the marked one.
pub fn check_marks(pod: &Pod) -> Result<()> {
    let found = pod.sh(&format!("cat /note /scratch/note /dev/shm/note; {}", converse("$(hostname)")))?;
    assert_eq!(found, format!("/\n/scratch\n/dev/shm\n2 {}", pod.name()));
    Ok(())
}

fn converse(word: &str) -> String {
    let until = |test: &str| format!("until {test}; do sleep 0.1; done");
    format!("{}; echo {word} >/tmp/in; {}", until("[ -p /tmp/in ]"), until(&format!("grep -s {word} /tmp/out")))
}
