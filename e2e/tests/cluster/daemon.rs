//! The node's daemon: its restart, and a node on which it cannot boot a guest.

use std::net::TcpListener;

use anyhow::{Result, ensure};
use tiffin_e2e::{Spec, eventually, node, scenario_alone};

use crate::canary::lab_addresses;

/// Stands in the daemon's place with a `/dev/kvm` that does nothing. The real one is back when this
/// is dropped, or after five minutes if the test is interrupted.
struct WithoutKvm;

impl WithoutKvm {
    fn start() -> Result<Self> {
        node::sh(
            r#"systemd-run --collect --unit tiffin-node-without-kvm -p BindPaths=/dev/null:/dev/kvm \
                -p Conflicts=tiffin-node.service -p After=tiffin-node.service \
                -p RuntimeMaxSec=300 -p OnFailure=tiffin-node.service \
                -p "$(systemctl show -p Environment tiffin-node)" /opt/tiffin/bin/tiffin-node"#,
        )
        .map(|_| Self)
    }
}

impl Drop for WithoutKvm {
    fn drop(&mut self) {
        let _ = node::sh("systemctl start tiffin-node");
    }
}

#[test]
fn a_node_without_working_kvm_says_so_and_pods_outlive_its_daemon() -> Result<()> {
    scenario_alone("daemon", |namespace| {
        let source = namespace.start(Spec::idle("source").annotate("tiffin.dev/capabilities", "unrestricted"))?;
        let server = TcpListener::bind((lab_addresses()?[0], 0))?;
        let dial = format!(
            "nc -w 30 {} {} -e true && echo open || echo closed",
            server.local_addr()?.ip(),
            server.local_addr()?.port()
        );
        source.sh("echo kept >/dev/shm/note")?;

        let broken = WithoutKvm::start()?;
        namespace.submit(Spec::idle("refused"))?.event("this node's KVM cannot boot a guest")?;
        namespace.kubectl(&["delete", "pod", "refused", "--wait=false"])?;
        drop(broken);

        assert_eq!(source.sh(&dial)?, "open");
        assert_eq!(source.fork("clone")?.sh("cat /dev/shm/note")?, "kept");
        source.annotate("tiffin.dev/capabilities-")?;
        eventually("the new daemon to take the grant away", || {
            ensure!(source.sh(&dial)? == "closed");
            Ok(())
        })
    })
}
