//! Puts a pod's settings into effect, at its start and whenever they change.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use futures::future::OptionFuture;
use tiffin_egress::{Link, Policy};
use tiffin_proto::node::Settings;
use tokio::net::TcpListener;

use crate::node::{self, SettingsWatch};
use crate::pod::Pod;
use crate::{reset, sdk};

/// What may cross a pod's edge.
pub struct Boundary {
    pub link: Link,
    sdk: Option<TcpListener>,
}

impl Boundary {
    pub fn new(link: Link) -> Self {
        Self { link, sdk: None }
    }

    pub async fn apply(&mut self, settings: &Settings) -> Result<()> {
        self.link.connect(if settings.unrestricted { Policy::Unrestricted } else { Policy::Deny }).await?;
        match (&settings.sdk_container, &self.sdk) {
            (Some(_), None) => self.sdk = Some(self.link.divert(sdk::PORT).await?),
            (None, Some(_)) => self.link.end_diversion().await.map(|()| self.sdk = None)?,
            _ => {}
        }
        Ok(())
    }

    /// Fails only if a right may not have been taken away, which the VM must not survive.
    pub async fn follow(mut self, pod: &Arc<Pod>, watch: Option<SettingsWatch>) -> Result<Infallible> {
        let Some(mut watch) = watch else { return std::future::pending().await };
        loop {
            let accept = OptionFuture::from(self.sdk.as_ref().map(|listener| sdk::accept(pod, listener)));
            let new = tokio::select! {
                new = watch.next() => new,
                Some(never) = accept => match never {},
            };
            let old = pod.settings().clone();
            // A pod that has left the API still belongs to its Sandbox.
            *pod.settings() = Settings { sandbox: new.sandbox.clone().or(old.sandbox), ..new.clone() };
            match self.apply(&new).await {
                Err(error) if old.unrestricted && !new.unrestricted => return Err(error),
                Err(error) => node::warn(pod.sandbox.pod.clone(), "Failed", format!("{error:#}")),
                Ok(()) => {}
            }
            if old.is_pooled && !new.is_pooled {
                tokio::spawn(claimed(pod.clone(), new.origin.is_some() && new.origin != old.origin));
            }
        }
    }
}

/// A claim that names something to start from must not get the pool's state in its place.
async fn claimed(pod: Arc<Pod>, has_own_origin: bool) {
    if has_own_origin && let Err(error) = reset::reset(&pod, None).await {
        node::warn(pod.sandbox.pod.clone(), "Failed", format!("the pod's VM is ended: {error:#}"));
        pod.abandon(error).await;
    }
    pod.is_pooled.send_replace(false);
}
