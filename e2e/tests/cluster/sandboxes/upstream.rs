//! Upstream's own tests, and its resources beside GKE's.

use std::process::Command;

use anyhow::Result;
use tiffin_e2e::{kubectl, run};

use super::scenario_alone;
use crate::images::published::{lab_image, registry};
use crate::snapshots::assert_says;

#[test]
#[ignore = "long"]
fn upstreams_runtime_class_tests_pass() -> Result<()> {
    scenario_alone("upstream", |_| {
        for (own, name) in [("pause", "pause:3.10"), ("busybox", "prometheus/busybox:glibc")] {
            lab_image(own)?.push(&registry()?, name)?;
        }
        let (reports, mut tests) = (tempfile::tempdir()?, Command::new("agent-sandbox-e2e"));
        tests.args(["-test.run=TestRuntimeClass", "-test.v", "-test.timeout=20m"]).current_dir(&reports);
        let output = run(tests.env("SANDBOX_RUNTIME_CLASS", "tiffin").env("SANDBOX_POOL_SIZES", "4"), "")?.success()?;
        for test in ["Lifecycle", "StartupComparison", "BurstRecovery"] {
            assert_says(&output, &[&format!("--- PASS: TestRuntimeClass{test} ")]);
        }
        Ok(())
    })
}

#[test]
#[ignore = "long"]
fn an_operator_leaves_anothers_pod_snapshots_alone() -> Result<()> {
    scenario_alone("foreign", |_| {
        let definition = "crd/podsnapshots.podsnapshot.gke.io";
        let manage =
            |by: &str| kubectl(&["label", definition, "--overwrite", &format!("app.kubernetes.io/managed-by={by}")]);
        let version = || kubectl(&["get", definition, "-o=jsonpath={.metadata.resourceVersion}"]);
        let before = manage("gke").and_then(|_| version())?;
        let (outcome, after) = (run(Command::new("timeout").args(["5", "tiffin-operator"]), ""), version());
        manage("tiffin-operator")?;
        assert_says(&outcome?.stderr, &["of its own"]);
        assert_eq!(after?, before);
        Ok(())
    })
}
