//! A link between real network stacks. A third namespace, behind a tap of its own, plays the guest.
//!
//! Needs `ip`, `nft` and the right to make network namespaces. None of them has a route out.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::thread;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sched::{CloneFlags, setns, unshare};
use tiffin_egress::{Link, Policy, create_tap};

const PATIENCE: Duration = Duration::from_secs(10);
/// The pod's and the outside's address in each family.
const FAMILIES: [(&str, &str); 2] = [("192.0.2.2", "192.0.2.1"), ("2001:db8::2", "2001:db8::1")];

struct Namespace(File);

impl Namespace {
    fn new() -> Self {
        let make = || {
            unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root");
            Self(File::open("/proc/thread-self/ns/net").unwrap())
        };
        thread::spawn(make).join().unwrap()
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let work = || setns(&self.0, CloneFlags::CLONE_NEWNET).map(|()| work()).unwrap();
        thread::scope(|scope| scope.spawn(work).join().unwrap())
    }

    fn sh(&self, script: &str) -> String {
        let output = self.run(|| Command::new("sh").args(["-ec", script]).output().unwrap());
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Opens a connection to a listener of `server`'s, and gives both ends.
    fn dial(&self, server: &Self, ip: &str) -> std::io::Result<(TcpStream, TcpStream)> {
        let listener = server.run(|| TcpListener::bind((ip, 0)))?;
        let client = self.run(|| TcpStream::connect_timeout(&listener.local_addr()?, PATIENCE))?;
        let (server, _) = listener.accept()?;
        [&client, &server].into_iter().try_for_each(|end| end.set_read_timeout(Some(PATIENCE)))?;
        Ok((client, server))
    }

    fn udp(&self, ip: &str) -> UdpSocket {
        let socket = self.run(|| UdpSocket::bind((ip, 0))).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }
}

struct World {
    outside: Namespace,
    pod: Namespace,
    guest: Namespace,
    link: Link,
}

impl World {
    async fn new() -> Self {
        let [outside, pod, guest] = [(); 3].map(|()| Namespace::new());
        outside.sh(&format!(
            "ip link add eth0 up type veth peer eth0 netns {}
             ip address add 192.0.2.1/24 dev eth0; ip address add 2001:db8::1/64 dev eth0 nodad
             nft 'table inet canary {{ chain seen {{ type filter hook prerouting priority -500
                 icmpv6 type 130-143 accept; counter; }}; }}'",
            pod.path()
        ));
        pod.sh("ip link set lo up; ip link set eth0 up; echo 1 > /proc/sys/net/ipv4/conf/all/rp_filter
                ip address add 192.0.2.2/24 dev eth0; ip address add 2001:db8::2/64 dev eth0 nodad
                ip route add default via 192.0.2.1 mtu 1370; ip route add default via 2001:db8::1");
        let link = Link::open(pod.path().as_ref()).await.unwrap();
        let network = link.network();
        let near = link.tap().into_inner::<File>().unwrap();

        let far = guest.run(create_tap).unwrap().into_inner::<File>().unwrap();
        let mac = network.mac.map(|byte| format!("{byte:02x}")).join(":");
        guest.sh(&format!("ip link set tiffin0 address {mac} mtu {} arp off up", network.mtu));
        guest.sh("echo 1 > /proc/sys/net/ipv4/conf/tiffin0/accept_local");
        for (address, prefix) in network.addresses {
            guest.sh(&format!("ip address add {address}/{prefix} dev tiffin0"));
        }
        relay(near.try_clone().unwrap(), far.try_clone().unwrap());
        relay(far, near);
        Self { outside, pod, guest, link }
    }

    /// How many packets have come out of the pod, besides neighbour and multicast discovery.
    fn seen(&self) -> u32 {
        let listing = self.outside.sh("nft list table inet canary");
        listing.split_whitespace().skip_while(|word| *word != "packets").nth(1).unwrap().parse().unwrap()
    }
}

fn relay(mut from: File, mut to: File) {
    thread::spawn(move || {
        let mut frame = vec![0; 1 << 17];
        while poll(&mut [PollFd::new(from.as_fd(), PollFlags::POLLIN)], 30_000u16) == Ok(1) {
            let _ = from.read(&mut frame).and_then(|length| to.write(&frame[..length]));
        }
    });
}

fn transfer(mut from: &TcpStream, mut to: &TcpStream) {
    let (sent, mut received) = (vec![7; 4 << 20], vec![0; 4 << 20]);
    thread::scope(|scope| {
        scope.spawn(|| from.write_all(&sent).unwrap());
        to.read_exact(&mut received).unwrap();
    });
    assert!(sent == received);
}

#[tokio::test]
async fn inbound_connections_reach_the_guest_under_deny() {
    let World { outside, pod, guest, link } = World::new().await;
    assert_eq!(link.network().mtu, 1370);
    link.connect(Policy::Deny).await.unwrap();
    for (pod_ip, outside_ip) in FAMILIES {
        let (client, server) = outside.dial(&guest, pod_ip).unwrap();
        transfer(&client, &server);
        transfer(&server, &client);

        // Both datagrams travel as fragments.
        let (client, server, mut datagram) = (outside.udp(outside_ip), guest.udp(pod_ip), [0; 4000]);
        client.send_to(&datagram, server.local_addr().unwrap()).unwrap();
        server.send_to(&[1; 4000], server.recv_from(&mut datagram).unwrap().1).unwrap();
        assert_eq!(client.recv(&mut datagram).unwrap(), 4000);

        let (client, server) = pod.dial(&outside, outside_ip).expect("the namespace keeps its own connections");
        transfer(&server, &client);
    }
}

#[tokio::test]
async fn e4_nothing_leaves_without_a_grant() {
    let world = World::new().await;
    let World { outside, pod, guest, link } = &world;
    let send = |from: &str, to: &str| {
        for length in [10, 4000] {
            guest.udp(from).send_to(&vec![0; length], (to, 443)).unwrap();
        }
    };
    FAMILIES.into_iter().for_each(|(from, to)| send(from, to));
    link.connect(Policy::Deny).await.unwrap();
    let in_namespace = pod.udp("0.0.0.0");
    let broadcast = guest.udp("192.0.2.2");
    broadcast.set_broadcast(true).unwrap();
    broadcast.send_to(b"input", ("255.255.255.255", in_namespace.local_addr().unwrap().port())).unwrap();
    for (from, to) in FAMILIES {
        send(from, to);
        // The reset also shows that the packets before it have been judged.
        assert_eq!(guest.dial(outside, to).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
    assert_eq!(world.seen(), 0);

    link.connect(Policy::Unrestricted).await.unwrap();
    guest.sh("ip address add 192.0.2.9/24 dev tiffin0; ip address add 2001:db8:1::9/64 dev tiffin0");
    send("192.0.2.9", "192.0.2.1");
    send("2001:db8:1::9", "2001:db8::1");
    let control = outside.udp("192.0.2.1");
    guest.udp("192.0.2.2").send_to(b"control", control.local_addr().unwrap()).unwrap();
    control.recv(&mut [0; 8]).unwrap();
    assert_eq!(world.seen(), 1, "only the pod's own address may leave");
    in_namespace.set_nonblocking(true).unwrap();
    assert_eq!(in_namespace.recv(&mut [0; 8]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[tokio::test]
async fn e4_a_revoked_grant_resets_outbound_connections_only() {
    let World { outside, guest, link, pod: _pod } = World::new().await;
    for (pod_ip, outside_ip) in FAMILIES {
        link.connect(Policy::Unrestricted).await.unwrap();
        let (mut outbound, mut far_end) = guest.dial(&outside, outside_ip).unwrap();
        let (client, server) = outside.dial(&guest, pod_ip).unwrap();
        transfer(&outbound, &far_end);

        link.connect(Policy::Deny).await.unwrap();
        let after = outbound.write_all(b"late").and_then(|()| outbound.read(&mut [0]));
        assert_eq!(after.unwrap_err().kind(), ErrorKind::ConnectionReset);
        transfer(&server, &client);
        far_end.set_nonblocking(true).unwrap();
        assert_eq!(far_end.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

#[tokio::test]
async fn n1_the_guest_hears_when_the_cni_gave_no_route() {
    let World { pod, guest, link, outside: _outside } = World::new().await;
    pod.sh("ip route del default; ip -6 route del default");
    guest.sh("ip route add default dev tiffin0; ip -6 route add default dev tiffin0");
    link.connect(Policy::Unrestricted).await.unwrap();
    for far in ["203.0.113.1:80", "[2001:db8:ff::1]:80"] {
        let error = guest.run(|| TcpStream::connect_timeout(&far.parse().unwrap(), PATIENCE)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NetworkUnreachable, "{far}");
    }
}

#[tokio::test]
async fn n1_a_second_interface_is_refused_by_name() {
    let pod = Namespace::new();
    pod.sh("ip link add eth0 up type veth peer net1; ip address add 192.0.2.2/24 dev eth0");
    Link::open(pod.path().as_ref()).await.expect("a device that is not in use does not count");
    pod.sh("ip link set net1 up");
    let error = format!("{:#}", Link::open(pod.path().as_ref()).await.err().unwrap());
    assert!(error.contains("several network interfaces (net1, eth0)"), "{error}");
}

#[tokio::test]
async fn p7_any_port_of_the_loopback_is_caught() {
    let World { pod, link, outside: _outside, guest: _guest } = World::new().await;
    link.connect(Policy::Deny).await.unwrap();
    for port in [1, 8080, 65535] {
        let client = pod.run(|| TcpStream::connect(("127.0.0.1", port))).unwrap();
        let (server, dialled) = link.loopback().accept().await.unwrap();
        assert_eq!(dialled, port);
        let server = server.into_std().unwrap();
        server.set_nonblocking(false).unwrap();
        transfer(&client, &server);
        transfer(&server, &client);
    }
}

#[tokio::test]
async fn p7_only_the_namespace_reaches_the_loopback() {
    let World { outside, pod, guest, link } = World::new().await;
    // Each stack is set to carry 127.0.0.1 over its links, as a node's can be.
    let allow = "echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet";
    pod.sh(allow);
    outside.sh(&format!("{allow}; ip route add 127.0.0.1 via 192.0.2.2"));
    guest.sh(&format!("{allow}; ip route add 127.0.0.1 dev tiffin0"));
    link.connect(Policy::Unrestricted).await.unwrap();
    let listener = pod.sh("ss --no-header --listening --tcp --numeric");
    let port: u16 = listener.split_whitespace().nth(3).unwrap().rsplit(':').next().unwrap().parse().unwrap();
    let dial = |from: &Namespace, port| {
        let connect = || TcpStream::connect_timeout(&([127, 0, 0, 1], port).into(), Duration::from_millis(300));
        from.run(connect).map_err(|error| error.kind())
    };
    for port in [port, 80] {
        assert_eq!(dial(&outside, port).unwrap_err(), ErrorKind::ConnectionRefused);
        assert_eq!(dial(&guest, port).unwrap_err(), ErrorKind::TimedOut);
    }
    let _control = dial(&pod, 81).unwrap();
    assert_eq!(link.loopback().accept().await.unwrap().1, 81, "nothing came before it");
}
