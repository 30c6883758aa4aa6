//! The stock Python SDK. `sdk.py` has the stories.

use std::process::Command;

use anyhow::Result;
use serde_json::json;
use tiffin_e2e::{Namespace, SANDBOXD, Spec, kubectl, run};

use super::{STEP, counter, scenario};

const SERVE_SDK: &str = "tiffin.dev/serve-sdk";

fn tell(namespace: &Namespace, story: &str, pool: &str) -> Result<()> {
    namespace.await_pool(pool)?;
    let mut python = Command::new("timeout");
    python.args(["600", "python", "-c", include_str!("sdk.py"), story, namespace.name(), pool]).env("STEP", STEP);
    run(&mut python, "")?.success().map(drop)
}

#[test]
fn the_sdk_claims_snapshots_suspends_and_restores_directly_and_through_a_tunnel() -> Result<()> {
    scenario("sdk", |namespace| {
        let spec = counter("direct").annotate(SERVE_SDK, "true");
        namespace.submit_pool(spec.open_template(), 1)?;
        namespace.submit_pool(spec.named("tunnel").template(), 1)?;
        kubectl(&["rollout", "status", "--namespace=agent-sandbox-system", "deployment/sandbox-router"])?;
        std::thread::scope(|scope| {
            let stories = ["direct", "tunnel"].map(|way| scope.spawn(move || tell(namespace, "life", way)));
            stories.into_iter().try_for_each(|story| story.join().expect("it does not panic"))
        })
    })
}

/// The annotation comes with the claim.
#[test]
fn the_sdk_works_as_the_containers_user_and_names_what_fails() -> Result<()> {
    scenario("sdk-edges", |namespace| {
        let spec = Spec::idle("direct")
            .with_main("securityContext", json!({"runAsUser": 1000}))
            .with_main("workingDir", "/tmp");
        namespace.submit_pool(spec.open_template(), 1)?;
        tell(namespace, "edges", "direct")
    })
}

#[test]
#[ignore = "long"]
fn an_image_with_upstreams_own_server_or_with_no_shell_works() -> Result<()> {
    scenario("sdk-images", |namespace| {
        let own = Spec::new("sandboxd", SANDBOXD, &["/sandboxd", "--root-dir=/tmp", "--listen-host=0.0.0.0"]);
        let listens = json!({"httpGet": {"port": 8080, "path": "/v1/health"}, "periodSeconds": 2, "timeoutSeconds": 9});
        namespace.submit_pool(own.with_main("readinessProbe", listens).template(), 1)?;
        let bare = Spec::new("direct", "lab.test/pause:latest", &["/catatonit", "-P"]).annotate(SERVE_SDK, "true");
        namespace.submit_pool(bare.open_template(), 1)?;
        tell(namespace, "sandboxd", "sandboxd")?;
        tell(namespace, "bare", "direct")
    })
}
