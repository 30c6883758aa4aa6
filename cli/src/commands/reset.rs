//! `kubectl tiffin reset`

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;

use crate::exec::Job;
use crate::names;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Reset {
    /// A running tiffin pod, with the same containers as the Snapshot's.
    #[arg(value_parser = names::pod)]
    pod: String,
    /// A Snapshot on the pod's node.
    #[arg(long, value_name = "SNAPSHOT", value_parser = names::snapshot)]
    to: String,
}

impl Reset {
    pub async fn run(self, session: &Session) -> Result<()> {
        let reset = async {
            let snapshot = async { session.stored(session.get(&self.to).await?).await };
            let (pod, snapshot) = tokio::try_join!(session.get::<Pod>(&self.pod), snapshot)?;
            session.exec(&pod, &snapshot, Job::Reset).await.map(|()| pod)
        };
        let pod = reset.await.with_context(|| format!("cannot reset pod {}", self.pod))?;
        session.screen.result(&pod, "reset")
    }
}
