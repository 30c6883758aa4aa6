//! The node loses its power.

use anyhow::Result;
use tiffin_e2e::{node, scenario_alone};

use crate::pair;

const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

#[test]
#[ignore = "long"]
fn s12_a_deleted_pod_is_restored_whole_after_a_hard_reboot_of_its_node() -> Result<()> {
    scenario_alone("reboot", |namespace| {
        let (source, boot) = (namespace.start(pair::spec("source"))?, node::sh(BOOT_ID)?);
        pair::leave_marks(&source)?;
        source.checkpoint("saved")?;
        // Waiting for the pod's end would give the node time to write what the store has not synced.
        namespace.kubectl(&["delete", "pod", "source", "--wait=false"])?;
        node::reboot()?;
        assert_ne!(node::sh(BOOT_ID)?, boot);
        namespace.kubectl(&["wait", "pod/source", "--for=delete", "--timeout=5m"])?;
        pair::check_marks(&namespace.restore("saved", "restored")?)
    })
}
