//! Logs, exec, attach, terminals, copies and forwarded ports.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tiffin_e2e::{Namespace, PATIENCE, Pod, Spec, Terminal, check_together, node, run, scenario, shell, short_or_long};

const PAGE_LINES: usize = 200_000;

/// `main` serves until its input ends, and then prints a last burst. `console` is a shell on a terminal.
fn subject(burst: usize) -> Spec {
    let main = format!(
        "seq {PAGE_LINES} >/tmp/index.html; httpd -h /tmp -p 127.0.0.1:80; httpd -h /tmp -p [::1]:81
         nc -ll -p 82 -e wc -c & touch /tmp/up; wc -c >/dev/termination-log; seq {burst} >&2; exec seq {burst}"
    );
    Spec::shell("streams", &main)
        .with_main("stdin", true)
        .with_main("stdinOnce", true)
        .beside(shell("console", "exec sh", json!({"stdin": true, "tty": true})))
        .with("shareProcessNamespace", true)
}

fn numbers(count: usize) -> String {
    (1..=count).map(|number| format!("{number}\n")).collect()
}

#[test]
fn p1_p2_p3_p4_p7_every_stream_arrives_whole_and_ends_in_order() -> Result<()> {
    scenario("streams", |namespace| {
        let burst = short_or_long(5_000, 200_000);
        check_together(&namespace.start_each_way(subject(burst))?, |pod| {
            exec(namespace, pod).context("exec")?;
            terminals(namespace, pod).context("terminals")?;
            copy(namespace, pod).context("cp")?;
            forward(namespace, pod).context("port-forward")?;
            attach(namespace, pod, burst).context("attach")
        })
    })
}

fn exec(namespace: &Namespace, pod: &Pod) -> Result<()> {
    let script = "until [ -e /tmp/up ]; do sleep 1; done; wc -c; echo err >&2; kill -15 $$";
    let ended = pod.exec("main", &["sh", "-c", script], "abc")?;
    assert_eq!((ended.code, ended.stdout.as_str(), ended.stderr.lines().next()), (Some(143), "3\n", Some("err")));
    let late = "(while [ -e /proc/$$ ]; do :; done; echo child) & kill -9 $$";
    let killed = pod.exec("main", &["sh", "-c", late], "")?;
    assert_eq!((killed.code, killed.stdout.as_str()), (Some(137), "child\n"));

    let client = run(Command::new("python").args(["-", namespace.name(), pod.name()]), include_str!("streams.py"))?;
    assert_eq!(client.success()?, "a b 5");

    let mut slow = namespace.command(&["exec", pod.name(), "--container=main", "--", "cat", "/tmp/index.html"]);
    let mut slow = slow.stdout(Stdio::piped()).spawn()?;
    let (mut output, mut text) = (slow.stdout.take().context("no output")?, String::new());
    while output.by_ref().take(32 << 10).read_to_string(&mut text)? > 0 {
        std::thread::sleep(Duration::from_millis(50));
    }
    ensure!(slow.wait()?.success() && text == numbers(PAGE_LINES), "a slow reader got {} bytes", text.len());
    Ok(())
}

fn terminals(namespace: &Namespace, pod: &Pod) -> Result<()> {
    // The size travels on a stream of its own.
    let await_size = |size| format!("until [ \"$(stty size)\" = '{size}' ]; do sleep 1; done; echo size $((6*7))\n");
    let mut terminal = Terminal::run(&namespace.command(&["exec", "-it", pod.name(), "-cmain", "--", "sh"]), 40, 120)?;
    terminal.converse("", "# ")?;
    terminal.converse(&await_size("40 120"), "size 42")?;
    terminal.resize(50, 132)?;
    terminal.converse(&await_size("50 132"), "size 42")?;
    terminal.converse("sh -c 'echo asleep $((6*7)); exec sleep 999'\n", "asleep 42")?;
    terminal.converse("\x03", "# ")?;
    terminal.converse("echo status $?; exit 4\n", "status 130")?;
    assert_eq!(terminal.finish()?, Some(4));

    let mut console = Terminal::run(&namespace.command(&["attach", "-it", pod.name(), "-cconsole"]), 30, 100)?;
    console.converse(&await_size("30 100"), "size 42")?;
    // The pod's processes share one namespace, whose first process reaps orphans.
    let neighbours = "echo $(pidof httpd | wc -w) servers, $(ps -o stat | grep -c Z) zombies >/dev/console\n";
    console.converse(neighbours, "2 servers, 0 zombies")?;
    console.converse("exec sh -c 'sleep 1; echo back $((6*7)) >/dev/console; exit 6' <&- >&- 2>&-\n", "")?;
    assert_eq!(pod.await_end_of("console")?["exitCode"], 6, "closing its streams must not hang it up");
    Ok(())
}

fn copy(namespace: &Namespace, pod: &Pod) -> Result<()> {
    let (folder, mut bytes) = (tempfile::tempdir()?, vec![0; short_or_long(1 << 20, 16 << 20)]);
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    let [sent, back] = ["sent", "back"].map(|name| format!("{}/{name}", folder.path().display()));
    let remote = format!("{}:/tmp/copy", pod.name());
    fs::write(&sent, &bytes)?;
    namespace.kubectl(&["cp", "--container=main", &sent, &remote])?;
    namespace.kubectl(&["cp", "--container=main", &remote, &back])?;
    ensure!(fs::read(back)? == bytes, "the file has changed on its way");
    Ok(())
}

/// The servers listen on 127.0.0.1, on ::1 and not at all.
fn forward(namespace: &Namespace, pod: &Pod) -> Result<()> {
    let mut forwarder = namespace.command(&["port-forward", "--address=127.0.0.1", pod.name(), ":80", ":81", ":83"]);
    let mut forwarder = forwarder.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut lines = BufReader::new(forwarder.stdout.take().context("no output")?).lines();
    let announced = lines.by_ref().take(3).collect::<Result<Vec<_>, _>>()?;
    let pages = Vec::from_iter(announced.iter().map(|line| get(line.split(' ').nth(2).context("no address")?)));
    ensure!(forwarder.wait()?.code() == Some(1), "kubectl has not been told of the closed port");
    for page in &pages[..2] {
        let page = page.as_ref().map_or("", String::as_str);
        ensure!(page.starts_with("HTTP/1.1 200") && page.ends_with(&numbers(PAGE_LINES)), "got {} bytes", page.len());
    }

    // containerd does not pass on the end of a request, so this client takes its place.
    let sandbox = format!("$(crictl pods --quiet --label io.kubernetes.pod.uid={})", pod.uid);
    let netns = format!("$(crictl inspectp {sandbox} | grep -om1 '/var/run/netns/[a-z0-9-]*')");
    assert_eq!(node::sh(&format!("printf abcd | nsenter --net={netns} busybox nc 127.0.0.1 82"))?, "4");
    Ok(())
}

fn get(address: &str) -> Result<String> {
    let (mut stream, mut page) = (TcpStream::connect(address)?, String::new());
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut page)?;
    Ok(page)
}

fn attach(namespace: &Namespace, pod: &Pod, burst: usize) -> Result<()> {
    run(&mut namespace.command(&["attach", "--stdin", pod.name(), "--container=main"]), "hello")?.success()?;
    assert_eq!(pod.await_end_of("main")?["message"], "5\n");
    expect_both_bursts(pod, burst)
}

/// `kubectl logs` mixes standard output and error, so this reads the file. It compares the digits, however they are cut.
fn expect_both_bursts(pod: &Pod, burst: usize) -> Result<()> {
    let (log, sum) = (format!("/var/log/pods/*_{}/main/0.log", pod.uid), "tr -cd 0-9 | cksum");
    let sums = format!("for name in stdout stderr; do grep -F $name {log} | cut -d' ' -f4 | {sum}; done");
    let sums = node::sh(&format!("{sums}; seq {burst} | {sum}"))?;
    ensure!(sums.lines().all(|sum| sums.ends_with(sum)), "of stdout, stderr and what they should be: {sums}");
    Ok(())
}

#[test]
#[ignore = "long"]
fn p1_no_exit_overtakes_the_output() -> Result<()> {
    scenario("p1", |namespace| {
        // Without line ends, each of which takes an emulated containerd a millisecond.
        let burst = |n| Spec::shell(&format!("burst-{n}"), "seq -s, 200000 >&2; exec seq -s, 200000");
        for round in 0..25 {
            for pod in namespace.submit_all([2 * round, 2 * round + 1].map(burst))? {
                assert_eq!(pod.await_end_of("main")?["exitCode"], 0);
                expect_both_bursts(&pod, 200_000)?;
            }
        }
        Ok(())
    })
}
