//! A pod's network is the same under runc, under tiffin and in a fork, with either CNI plugin.
//!
//! The three pods form a ring, so that each is once the client and once the server of every check.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tiffin_e2e::{Namespace, Pod, Spec, check_each, eventually, scenario, short_or_long};

use crate::canary::lab_addresses;
use crate::subject::{self, Subject};

/// As in `network.py`.
const OPEN_PORT: u16 = 9000;
const GUARDED_PORT: u16 = 9001;
const ECHO_PORT: u16 = 9002;
const PATIENCE: Duration = Duration::from_secs(20);

const CAPABILITIES: &str = "tiffin.dev/capabilities";
const SUBDOMAIN: &str = "ring";

/// One of the lab's pod networks.
struct Network {
    runc_class: Option<&'static str>,
    tiffin_class: &'static str,
    mtu: usize,
    first_host_port: u16,
    transfer_mib: usize,
}

#[test]
fn n2_pods_on_a_bridge_have_services_dns_and_policies() -> Result<()> {
    let transfer_mib = short_or_long(1, 10);
    let bridge = Network { runc_class: None, tiffin_class: "tiffin", mtu: 1500, first_host_port: 21000, transfer_mib };
    scenario("bridge", |namespace| bridge.check(namespace))
}

/// These pods have a /32 address, a static neighbour for their gateway, and less MTU on the route than on the device.
#[test]
fn n1_so_do_pods_behind_ptp_with_an_overlays_routes() -> Result<()> {
    let (runc_class, tiffin_class) = (Some("runc-ptp"), "tiffin-ptp");
    let ptp = Network { runc_class, tiffin_class, mtu: 1370, first_host_port: 21010, transfer_mib: 10 };
    scenario("ptp", |namespace| ptp.check(namespace))
}

impl Network {
    fn check(&self, namespace: &Namespace) -> Result<()> {
        let services = create_services(namespace, ["runc", "source", "clone"])?;
        let control = namespace.submit(self.spec("runc", 0).with("runtimeClassName", self.runc_class))?;
        let granted = |spec: Spec| spec.annotate(CAPABILITIES, "unrestricted");
        let source = subject::start(namespace, granted(self.spec("source", 1)))?;
        let clone = namespace.start(granted(self.spec("clone", 2)).annotate("tiffin.dev/fork-from", "source"))?;
        control.await_log("serving")?;
        let pods = [control.ready()?, source, clone];
        let ring = |check: &dyn Fn(&Pod, &Pod, &Service) -> Result<()>| {
            (0..3).map(|client| (client, (client + 1) % 3)).try_for_each(|(client, server)| {
                let pair = format!("from {} to {}", pods[client].name(), pods[server].name());
                println!("checking {pair}");
                check(&pods[client], &pods[server], &services[server]).context(pair)
            })
        };

        ring(&|client, server, _| asks(client, &server.ips, server))?;
        check_each(&pods, |pod| self.carries_packets_of_any_size(pod))?;
        ring(&reaches_the_service)?;
        ring(&|client, server, service| resolves_names(namespace, client, server, service))?;
        ring(&|_, server, service| is_reached_through_the_node(server, service))?;
        for direction in ["Egress", "Ingress"] {
            namespace.apply(only_the_open_port(direction))?;
            ring(&|client, _, service| await_guard(client, service, "True")).context(direction)?;
            namespace.kubectl(&["delete", "networkpolicy", "--all"])?;
            ring(&|client, _, service| await_guard(client, service, "False")).context(direction)?;
        }

        // Without the capability a pod still serves, and only that.
        let [control, source, clone] = &pods;
        source.annotate(&format!("{CAPABILITIES}-"))?;
        eventually("the Service to be refused", || {
            let answer = format!("{:?}", asks(source, &services[2].ips, clone));
            ensure!(answer.contains("ConnectionRefusedError"), answer);
            Ok(())
        })?;
        asks(control, &services[1].ips, source)?;
        is_reached_through_the_node(source, &services[1])
    }

    /// Every setting differs between the pods, so a clone that kept its source's would fail.
    fn spec(&self, name: &str, number: u16) -> Spec {
        let host_port = self.first_host_port + number;
        let port = |protocol| json!({"containerPort": OPEN_PORT, "hostPort": host_port, "protocol": protocol});
        let searches = [format!("{name}.test"), "kube-system.svc.cluster.local".into()];
        let mut spec = subject::spec(name)
            .with_main("args", [include_str!("network.py")])
            .with_main("ports", ["TCP", "UDP"].map(port))
            .with("runtimeClassName", self.tiffin_class)
            .with("hostname", format!("{name}-host"))
            .with("subdomain", SUBDOMAIN)
            .with("hostAliases", json!([{"ip": format!("192.0.2.{}", number + 1), "hostnames": ["alias.test"]}]))
            .with("dnsConfig", json!({"searches": searches, "options": [{"name": "attempts", "value": "4"}]}));
        spec.0["metadata"]["labels"] = json!({"name": name, "subdomain": SUBDOMAIN});
        spec
    }

    fn carries_packets_of_any_size(&self, pod: &Pod) -> Result<()> {
        let mut sent = vec![0; self.transfer_mib << 20];
        fastrand::fill(&mut sent);
        for (&ip, lab) in pod.ips.iter().zip(lab_addresses()?) {
            assert_eq!(pod.py(&format!("path_mtu('{lab}')"))?, self.mtu.to_string());
            let (stream, mut received) = (connect((ip, ECHO_PORT).into())?, vec![0; sent.len()]);
            std::thread::scope(|scope| {
                scope.spawn(|| (&stream).write_all(&sent));
                (&stream).read_exact(&mut received).context("the transfer stalled")
            })?;
            assert!(received == sent);
            // Between the two MTUs, and beyond both.
            for datagram in [&sent[..1400], &sent[..5000]] {
                assert!(exchange((ip, ECHO_PORT).into(), datagram)? == datagram);
            }
        }
        Ok(())
    }
}

/// A dual-stack Service in front of one pod.
struct Service {
    ips: [IpAddr; 2],
    node_port: u16,
}

/// One for each pod, and the headless one of their subdomain.
fn create_services(namespace: &Namespace, names: [&str; 3]) -> Result<Vec<Service>> {
    let service = |name: &str, mut spec: Value| {
        spec["ipFamilyPolicy"] = "RequireDualStack".into();
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
    };
    let ports = json!([
        {"name": "tcp", "port": OPEN_PORT},
        {"name": "udp", "port": OPEN_PORT, "protocol": "UDP"},
        {"name": "guarded", "port": GUARDED_PORT},
    ]);
    let mut items = Vec::from(names.map(|name| {
        let selector = json!({"name": name});
        let spec = json!({"type": "NodePort", "externalTrafficPolicy": "Local", "selector": selector, "ports": ports});
        service(name, spec)
    }));
    items.push(service(SUBDOMAIN, json!({"clusterIP": "None", "selector": {"subdomain": SUBDOMAIN}})));
    namespace.apply(json!({"apiVersion": "v1", "kind": "List", "items": items}))?;
    let read = |name| {
        let spec: Value =
            serde_json::from_str(&namespace.kubectl(&["get", "service", name, "-o=jsonpath={.spec}"])?)?;
        let node_port = serde_json::from_value(spec["ports"][0]["nodePort"].clone())?;
        Ok(Service { ips: serde_json::from_value(spec["clusterIPs"].clone())?, node_port })
    };
    names.into_iter().map(read).collect()
}

/// In each family, `server` answers at that address and sees the client's own.
fn asks(client: &Pod, addresses: &[IpAddr], server: &Pod) -> Result<()> {
    assert_eq!(client.ips.len(), 2);
    for (address, own) in addresses.iter().zip(&client.ips) {
        let answer = client.py(&format!("ask('{address}', {OPEN_PORT})"))?;
        assert_eq!(answer, format!("{}-host {own}", server.name()));
    }
    Ok(())
}

fn reaches_the_service(client: &Pod, server: &Pod, service: &Service) -> Result<()> {
    eventually("kube-proxy to learn of the pod", || asks(client, &service.ips, server))?;
    for ip in service.ips {
        let hairpin = server.py(&format!("ask('{ip}', {OPEN_PORT})"))?;
        assert!(hairpin.starts_with(&format!("{}-host ", server.name())), "{hairpin}");
    }
    Ok(())
}

fn resolves_names(namespace: &Namespace, client: &Pod, server: &Pod, service: &Service) -> Result<()> {
    let resolves = |name: &str, ips: &[IpAddr]| {
        let found = client.py(&format!("resolve('{name}')"))?;
        ensure!(found == Vec::from_iter(ips.iter().map(IpAddr::to_string)).join(" "), "{name} is {found}");
        Ok(())
    };
    let (name, namespace) = (server.name(), namespace.name());
    eventually("CoreDNS to learn of the pod", || resolves(&format!("{name}-host.{SUBDOMAIN}"), &server.ips))?;
    for name in [name.into(), format!("{name}.{namespace}"), format!("{name}.{namespace}.svc.cluster.local.")] {
        resolves(&name, &service.ips)?;
    }
    assert!(format!("{:?}", resolves("none-such", &[])).contains("Name or service not known"));

    let alias = serde_json::from_value(client.spec.0["spec"]["hostAliases"][0]["ip"].clone())?;
    resolves("alias.test", &[alias])?;
    let own = client.name();
    assert_eq!(client.py("socket.getfqdn()")?, format!("{own}-host.{SUBDOMAIN}.{namespace}.svc.cluster.local"));
    let settings = client.py("open('/etc/resolv.conf').read()")?;
    assert!(settings.contains(&format!(" {own}.test ")) && settings.contains("attempts:4"), "{settings}");
    resolves("kube-dns", &["10.96.0.10".parse()?]).context("by the search domain in dnsConfig")
}

/// By its hostPort and by a NodePort, which both keep the client's address.
fn is_reached_through_the_node(pod: &Pod, service: &Service) -> Result<()> {
    let host_port = serde_json::from_value(pod.spec.0["spec"]["containers"][0]["ports"][0]["hostPort"].clone())?;
    let status = pod.status()?;
    for (family, lab) in lab_addresses()?.into_iter().enumerate() {
        let node: IpAddr = serde_json::from_value(status["hostIPs"][family]["ip"].clone())?;
        let expected = format!("{}-host {lab}", pod.name());
        for port in [host_port, service.node_port] {
            assert_eq!(std::io::read_to_string(connect((node, port).into())?)?, expected, "port {port}");
        }
        assert_eq!(exchange((node, host_port).into(), b"?")?, expected.as_bytes());
    }
    Ok(())
}

/// A policy under which the pods reach only one another's open port, and the test their subjects.
fn only_the_open_port(direction: &str) -> Value {
    let (pods, ports) =
        (json!([{"podSelector": {}}]), json!([{"port": OPEN_PORT}, {"port": OPEN_PORT, "protocol": "UDP"}]));
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "guard"},
        "spec": {
            "podSelector": {},
            "policyTypes": [direction],
            "egress": [{"to": pods, "ports": ports}],
            "ingress": [{"from": pods, "ports": ports}, {"ports": [{"port": subject::PORT}]}],
        },
    })
}

fn await_guard(client: &Pod, service: &Service, expected: &str) -> Result<()> {
    service.ips.iter().try_for_each(|ip| {
        eventually("the policy's change to take effect", || {
            ensure!(client.py(&format!("is_guarded('{ip}')"))? == expected, "is_guarded('{ip}') is not {expected}");
            Ok(())
        })
    })
}

fn connect(server: SocketAddr) -> Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&server, PATIENCE).with_context(|| format!("cannot reach {server}"))?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    Ok(stream)
}

fn exchange(server: SocketAddr, datagram: &[u8]) -> Result<Vec<u8>> {
    let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.connect(server)?;
    socket.send(datagram)?;
    let mut answer = vec![0; 1 << 16];
    let length = socket.recv(&mut answer).with_context(|| format!("{server} does not answer by UDP"))?;
    Ok(answer[..length].into())
}
