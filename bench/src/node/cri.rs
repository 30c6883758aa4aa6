//! Calls containerd as the kubelet would.

use std::cell::Cell;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use k8s_cri::v1::runtime_service_client::RuntimeServiceClient;
use k8s_cri::v1::*;
use tiffin_bare::BUSYBOX;

use super::system::Temporary;
use crate::job::{IDLE, Sample};

pub const CONTAINERD: &str = "unix:///run/containerd/containerd.sock";
const SLICE: &str = "tiffinbench.slice";

pub struct Cri {
    pods: Cell<u32>,
    _kubelet_stopped: Temporary,
}

impl Cri {
    /// Stops the kubelet, which would remove the pods. Running pods go on meanwhile.
    pub async fn take_over() -> Result<Self> {
        let stopped = Temporary::change(
            &format!("systemctl stop kubelet; systemctl start {SLICE}"),
            // The kubelet removes whatever a failed run has left.
            &format!("systemctl stop {SLICE}; systemctl start kubelet"),
        )?;
        Ok(Self { pods: Cell::new(0), _kubelet_stopped: stopped })
    }

    pub async fn start_one_of_each(&self) -> Result<Vec<Sample>> {
        Ok(vec![self.start("tiffin").await.context("tiffin")?, self.start("runc").await.context("runc")?])
    }

    async fn start(&self, handler: &str) -> Result<Sample> {
        let mut client = RuntimeServiceClient::connect(CONTAINERD).await?;
        let name = format!("bench-{}-{}", std::process::id(), self.pods.replace(self.pods.get() + 1));
        let logs = tempfile::tempdir()?;
        let config = Some(sandbox(&name, &logs.path().to_string_lossy()));

        let began = Instant::now();
        let request = RunPodSandboxRequest { config: config.clone(), runtime_handler: handler.into() };
        let pod_sandbox_id = client.run_pod_sandbox(request).await?.into_inner().pod_sandbox_id;
        let sandbox_ran = began.elapsed();
        let request = CreateContainerRequest {
            pod_sandbox_id: pod_sandbox_id.clone(),
            config: Some(container()),
            sandbox_config: config,
        };
        let container_id = client.create_container(request).await?.into_inner().container_id;
        client.start_container(StartContainerRequest { container_id: container_id.clone() }).await?;
        let container_ran = began.elapsed();
        let code = client.exec_sync(run_true(container_id)).await?.into_inner().exit_code;
        let finished = began.elapsed();
        succeed(code)?;

        client.stop_pod_sandbox(StopPodSandboxRequest { pod_sandbox_id: pod_sandbox_id.clone() }).await?;
        client.remove_pod_sandbox(RemovePodSandboxRequest { pod_sandbox_id }).await?;
        Ok(Sample::time(finished)
            .note_time("sandbox", sandbox_ran)
            .note_time("container", container_ran - sandbox_ran)
            .note_time("command", finished - container_ran))
    }
}

pub async fn exec_in_each(containers: &[String]) -> Result<Vec<Sample>> {
    let mut client = RuntimeServiceClient::connect(CONTAINERD).await?;
    // A connection's first call also sets it up.
    client.version(VersionRequest::default()).await?;
    let mut samples = Vec::new();
    for container in containers {
        let began = Instant::now();
        succeed(client.exec_sync(run_true(container.clone())).await?.into_inner().exit_code)?;
        samples.push(Sample::time(began.elapsed()));
    }
    Ok(samples)
}

pub fn run_true(container_id: String) -> ExecSyncRequest {
    ExecSyncRequest { container_id, cmd: vec!["true".into()], timeout: 120 }
}

pub fn succeed(code: i32) -> Result<()> {
    ensure!(code == 0, "`true` has ended with code {code}");
    Ok(())
}

fn sandbox(name: &str, logs: &str) -> PodSandboxConfig {
    PodSandboxConfig {
        metadata: Some(PodSandboxMetadata {
            name: name.into(),
            uid: name.into(),
            namespace: "tiffin-bench".into(),
            attempt: 0,
        }),
        hostname: name.into(),
        log_directory: logs.into(),
        linux: Some(LinuxPodSandboxConfig {
            cgroup_parent: SLICE.into(),
            security_context: Some(LinuxSandboxSecurityContext {
                namespace_options: Some(namespaces()),
                ..Default::default()
            }),
            ..Default::default()
        }),
        ..Default::default()
    }
}

fn container() -> ContainerConfig {
    ContainerConfig {
        metadata: Some(ContainerMetadata { name: "main".into(), attempt: 0 }),
        image: Some(ImageSpec { image: BUSYBOX.into(), ..Default::default() }),
        command: IDLE.map(String::from).into(),
        log_path: "main.log".into(),
        linux: Some(LinuxContainerConfig {
            security_context: Some(LinuxContainerSecurityContext {
                namespace_options: Some(namespaces()),
                ..Default::default()
            }),
            ..Default::default()
        }),
        ..Default::default()
    }
}

/// Those of an ordinary Kubernetes pod.
fn namespaces() -> NamespaceOption {
    NamespaceOption { pid: NamespaceMode::Container.into(), ..Default::default() }
}
