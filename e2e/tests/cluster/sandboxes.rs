//! tiffin under upstream's agent-sandbox controller and SDK, both unmodified.

mod faults;
mod pools;
mod sdk;
mod suspension;
mod upstream;

use anyhow::Result;
use tiffin_e2e::{Namespace, Pod, Spec};

/// Has a secret and a count only in its memory. Notes a stop signal where that outlasts the pod.
const COUNTER: &str =
    "read secret </proc/sys/kernel/random/uuid; trap 'n=$((n+1)); echo $secret $n >/dev/shm/count' USR1
    trap 'touch /data/signalled; exit' TERM; touch /tmp/up; sleep 86400 & while :; do wait; done";
const STEP: &str = "until [ -e /tmp/up ]; do sleep 0.1; done
    rm -f /dev/shm/count; kill -USR1 1; until [ -s /dev/shm/count ]; do sleep 0.1; done; cat /dev/shm/count";

fn scenario(name: &str, story: impl FnOnce(&Namespace) -> Result<()>) -> Result<()> {
    tiffin_e2e::scenario(name, |namespace| story(namespace).and_then(|()| namespace.delete_sandboxes()))
}

fn scenario_alone(name: &str, story: impl FnOnce(&Namespace) -> Result<()>) -> Result<()> {
    tiffin_e2e::scenario_alone(name, |namespace| story(namespace).and_then(|()| namespace.delete_sandboxes()))
}

fn counter(name: &str) -> Spec {
    Spec::shell(name, COUNTER).memory_limit("128Mi")
}

/// What a test knows of one [`counter`] process.
#[derive(Clone)]
struct Memory {
    secret: String,
    count: u32,
}

impl Memory {
    /// Of a process that has not counted yet.
    fn of(pod: &Pod) -> Result<Self> {
        let seen = pod.sh(STEP)?;
        let (secret, count) = seen.split_once(' ').unwrap_or_default();
        assert_eq!(count, "1", "pod {} has not started cold", pod.name());
        Ok(Self { secret: secret.into(), count: 1 })
    }

    #[track_caller]
    fn goes_on_in(&mut self, pod: &Pod) -> Result<()> {
        self.count += 1;
        assert_eq!(pod.sh(STEP)?, format!("{} {}", self.secret, self.count));
        Ok(())
    }
}
