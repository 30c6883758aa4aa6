//! The first process of the lab's PID, network and mount namespaces. When it ends, for whatever reason,
//! the kernel takes every process, interface and mount of the lab with it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::PathBuf;
use std::process::{self, Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::wait::wait;
use nix::unistd::Pid;

use super::credentials::{AGENT_SANDBOX, TIFFIN_OPERATOR};
use super::plan::{self, Node, PodNetwork};
use super::{State, machine};
use crate::build::{agent_sandbox, debian};
use crate::process::{Run, cmd, retry, tail};
use crate::{cache, product};

const ETCD: &str = "http://127.0.0.1:2379";

pub fn supervise(nodes: u8, memory_gib: u32) -> Result<()> {
    let state = State::locate();
    let _presence = state.announce()?;
    // Whoever started the lab sends a byte to let it live on. Otherwise it ends with them.
    thread::spawn(|| {
        if io::stdin().read_exact(&mut [0]).is_err() {
            process::exit(0);
        }
    });
    fs::create_dir(state.scratch())?;
    cmd!("mount", "-t", "tmpfs", "lab", state.scratch()).quietly()?;
    wire(nodes)?;

    let mut daemons = Daemons { state: &state, names: HashMap::new() };
    for node in Node::all(nodes) {
        daemons.start(&node.name(), &mut machine::command(&state, node, memory_gib)?)?;
    }
    daemons.start_control_plane()?;
    daemons.start_dns()?;
    daemons.start_registry()?;
    daemons.start_operator()?;
    daemons.watch()
}

/// A bridge with a tap for each node, routes to the pods and the Services, and no route out.
fn wire(nodes: u8) -> Result<()> {
    fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
    fs::write("/proc/sys/net/ipv6/conf/all/forwarding", "1")?;
    fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0")?;
    let ip = |line: &str| cmd!("ip").args(line.split(' ')).quietly();
    ip("link set lo up")?;
    ip("link add lab up type bridge")?;
    ip(&format!("address add {}/24 dev lab", plan::LAB_V4))?;
    ip(&format!("address add {}/64 dev lab nodad", plan::LAB_V6))?;
    for node in Node::all(nodes) {
        ip(&format!("tuntap add {} mode tap", node.name()))?;
        ip(&format!("link set {} master lab up", node.name()))?;
        for network in [PodNetwork::Bridge, PodNetwork::Ptp] {
            ip(&format!("route add {} via {}", node.pods_v4(network), node.v4()))?;
            ip(&format!("route add {} via {}", node.pods_v6(network), node.v6()))?;
        }
    }
    ip(&format!("route add {} via {}", plan::SERVICES_V4, Node(1).v4()))?;
    ip(&format!("route add {} via {}", plan::SERVICES_V6, Node(1).v6()))
}

struct Daemons<'a> {
    state: &'a State,
    names: HashMap<Pid, String>,
}

impl Daemons<'_> {
    fn start(&mut self, name: &str, command: &mut Command) -> Result<()> {
        let log = File::create(self.state.log(name))?;
        let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
        let child = child.with_context(|| format!("cannot start {name}"))?;
        self.names.insert(Pid::from_raw(child.id() as i32), name.into());
        Ok(())
    }

    /// The flags name files relative to the directory of credentials.
    fn start_part(&mut self, program: &str, flags: &str) -> Result<()> {
        let command = cmd!(self.state.kubernetes().join(program));
        self.start(program, command.args(flags.split_whitespace()).current_dir(self.state.credentials().0))
    }

    fn start_control_plane(&mut self) -> Result<()> {
        let (address, port) = (plan::LAB_V4, plan::API_PORT);
        let services = [plan::SERVICES_V4, plan::SERVICES_V6].join(",");
        self.start_part(
            "etcd",
            &format!("--data-dir=../scratch/etcd --listen-client-urls={ETCD} --advertise-client-urls={ETCD}"),
        )?;
        self.start_part(
            "kube-apiserver",
            &format!(
                "--etcd-servers={ETCD} --advertise-address={address} --secure-port={port}
                --service-cluster-ip-range={services} --allow-privileged
                --tls-cert-file=api.crt --tls-private-key-file=api.key --token-auth-file=tokens.csv
                --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction
                --feature-gates=MutatingAdmissionPolicy=true,ImageVolume=true
                --runtime-config=admissionregistration.k8s.io/v1beta1
                --service-account-issuer=https://kubernetes.default.svc
                --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
                --kubelet-client-certificate=api.crt --kubelet-client-key=api.key --kubelet-timeout=60s
                --kubelet-certificate-authority=ca.crt --kubelet-preferred-address-types=InternalIP"
            ),
        )?;
        let ready = || self.state.kubectl().args(["get", "--raw=/readyz"]).quietly();
        retry("the API server", Duration::from_secs(180), ready)?;
        // The range of Services and the namespace kube-system may come a moment later.
        let objects = self.write_settings("objects.yaml", include_str!("objects.yaml"))?;
        let apply = || self.state.kubectl().args(["apply", "--filename"]).arg(&objects).quietly();
        retry("the lab's objects", Duration::from_secs(30), apply)?;
        if self.state.agent_sandbox().exists() {
            self.start_agent_sandbox()?;
        }
        let client = "--kubeconfig=../kubeconfig --leader-elect=false --secure-port=0";
        self.start_part("kube-scheduler", client)?;
        self.start_part(
            "kube-controller-manager",
            &format!(
                "{client} --root-ca-file=ca.crt --service-account-private-key-file=accounts.key
                --node-monitor-grace-period=15m --kube-api-qps=200 --kube-api-burst=400"
            ),
        )
    }

    fn start_dns(&mut self) -> Result<()> {
        self.write_settings("Corefile", include_str!("Corefile"))?;
        self.start_part("coredns", "-conf=../scratch/Corefile")
    }

    fn start_registry(&mut self) -> Result<()> {
        let settings = self.write_settings("registry.yaml", include_str!("registry.yaml"))?;
        fs::create_dir(self.state.pushed_images())?;
        let mut registry = debian::program(&self.state.registry_tree(), "docker-registry");
        self.start("registry", registry.arg("serve").arg(settings).current_dir(self.state.pushed_images()))
    }

    fn start_operator(&mut self) -> Result<()> {
        let kubeconfig = self.kubeconfig(TIFFIN_OPERATOR)?;
        let keeper = cmd!("/proc/self/exe", "keep", self.state.operator());
        self.start(product::OPERATOR, keeper.env_clear().env("KUBECONFIG", kubeconfig))
    }

    /// The controller runs here, at native speed, so its Deployment is emptied before anything acts on that.
    fn start_agent_sandbox(&mut self) -> Result<()> {
        let (release, kubectl) = (self.state.agent_sandbox(), || self.state.kubectl());
        kubectl().args(["apply", "--server-side", "--kustomize"]).arg(release.join("k8s")).quietly()?;
        kubectl()
            .args(["scale", "--namespace=agent-sandbox-system", "deployment", "--all", "--replicas=0"])
            .quietly()?;
        let router = self.write_settings("router.yaml", include_str!("router.yaml"))?;
        kubectl().args(["apply", "--filename"]).arg(router).quietly()?;
        let served = || kubectl().args(["get", "sandboxes,sandboxclaims,sandboxtemplates,sandboxwarmpools"]).quietly();
        retry("agent-sandbox's resources", Duration::from_secs(60), served)?;
        let controller = cmd!(release.join(agent_sandbox::CONTROLLER), "--extensions", "--leader-elect=false");
        controller.args(["--metrics-bind-address=0", "--health-probe-bind-address=0"]);
        self.start(agent_sandbox::CONTROLLER, controller.env_clear().env("KUBECONFIG", self.kubeconfig(AGENT_SANDBOX)?))
    }

    fn kubeconfig(&self, user: &str) -> Result<PathBuf> {
        let credentials = self.state.credentials();
        self.write_settings(&user.replace(':', "-"), &credentials.kubeconfig(user, &credentials.file("ca.crt"))?)
    }

    fn write_settings(&self, name: &str, template: &str) -> Result<PathBuf> {
        let path = self.state.scratch().join(name);
        cache::write(&path, plan::fill(template))?;
        Ok(path)
    }

    /// Half a lab would fail tests in misleading ways, so the first daemon to end ends it.
    fn watch(&self) -> Result<()> {
        loop {
            let status = wait()?;
            if let Some(name) = status.pid().and_then(|pid| self.names.get(&pid)) {
                bail!("{name} ended ({status:?}):\n{}", tail(&cache::read_text(self.state.log(name))?));
            }
        }
    }
}
