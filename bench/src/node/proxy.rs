//! The calls that a kubelet keeps making, through the CRI proxy and around it.

use std::time::Instant;

use anyhow::Result;
use k8s_cri::v1::image_service_client::ImageServiceClient;
use k8s_cri::v1::runtime_service_client::RuntimeServiceClient;
use k8s_cri::v1::*;
use tiffin_bare::BUSYBOX;
use tonic::transport::{Channel, Endpoint};

use super::cri::{CONTAINERD, run_true, succeed};
use crate::job::Sample;

const PROXY: &str = "unix:///run/tiffin/cri.sock";

/// Each connection stays open, as a kubelet's does.
pub struct Ways {
    proxy: Channel,
    direct: Channel,
    /// tiffin's, and runc's.
    containers: [String; 2],
}

impl Ways {
    pub async fn connect(containers: [String; 2]) -> Result<Self> {
        let connect = async |socket| Endpoint::from_static(socket).connect().await;
        Ok(Self { proxy: connect(PROXY).await?, direct: connect(CONTAINERD).await?, containers })
    }

    pub async fn call_each(&self) -> Result<Vec<Sample>> {
        let ([proxy_mix, proxy_queries], [mix, queries]) =
            (self.mix(&self.proxy).await?, self.mix(&self.direct).await?);
        Ok(vec![proxy_mix, mix, proxy_queries, queries])
    }

    /// The time of all calls, and that of the queries, which containerd answers by itself.
    async fn mix(&self, channel: &Channel) -> Result<[Sample; 2]> {
        let mut runtime = RuntimeServiceClient::new(channel.clone());
        let mut images = ImageServiceClient::new(channel.clone());
        let began = Instant::now();
        runtime.version(VersionRequest::default()).await?;
        runtime.status(StatusRequest::default()).await?;
        runtime.list_pod_sandbox(ListPodSandboxRequest::default()).await?;
        let listed = runtime.list_containers(ListContainersRequest::default()).await?.into_inner().containers;
        for Container { id, pod_sandbox_id, .. } in listed.into_iter().filter(|it| self.containers.contains(&it.id)) {
            runtime.pod_sandbox_status(PodSandboxStatusRequest { pod_sandbox_id, verbose: false }).await?;
            runtime.container_status(ContainerStatusRequest { container_id: id, verbose: false }).await?;
        }
        let image = Some(ImageSpec { image: BUSYBOX.into(), ..Default::default() });
        images.image_status(ImageStatusRequest { image, verbose: false }).await?;
        images.list_images(ListImagesRequest::default()).await?;
        images.image_fs_info(ImageFsInfoRequest::default()).await?;
        let queries = began.elapsed();

        runtime.list_container_stats(ListContainerStatsRequest::default()).await?;
        succeed(runtime.exec_sync(run_true(self.containers[0].clone())).await?.into_inner().exit_code)?;
        Ok([began.elapsed(), queries].map(Sample::time))
    }
}
