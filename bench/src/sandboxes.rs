//! The rows that go through upstream's agent-sandbox.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::json;
use tiffin_e2e::{Namespace, PYTHON, SANDBOXD, Spec, run};

use crate::job::{IDLE, Sample};
use crate::pods::{run_command, sized};
use crate::report::Measured;

/// For what a run leaves the node to do, such as verifying a snapshot.
const SETTLE: Duration = Duration::from_secs(6);
/// Has NumPy loaded, and evaluates what comes through a pipe.
const INTERPRETER: &str = "import numpy, os, signal
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
os.mkfifo('/tmp/out'); os.mkfifo('/tmp/in')
while True: answer = eval(open('/tmp/in').read()); print(answer, file=open('/tmp/out', 'w'))";
pub const ASK_INTERPRETER: &str = "echo 'numpy.arange(10).sum()' >/tmp/in; cat /tmp/out";
pub const IMPORT: &str = "python3 -c 'import numpy; print(numpy.arange(10).sum())'";

/// Both pools have the same image and interpreter. runc's also has upstream's server, which tiffin's does not need.
pub fn claim(command: &str, runs: usize) -> Result<Measured> {
    let namespace = Namespace::create("bench")?;
    let member = |name, first: &str| {
        let loaded = json!({"exec": {"command": ["test", "-p", "/tmp/in"]}, "periodSeconds": 2, "timeoutSeconds": 9, "failureThreshold": 99});
        let script = format!("{first} exec python3 -c \"$0\"");
        sized(Spec::new(name, SANDBOXD, &["sh", "-c", &script, INTERPRETER])).with_main("startupProbe", loaded)
    };
    let source = namespace.start(member("source", ""))?;
    source.checkpoint("golden").and_then(|()| source.delete())?;
    let golden =
        member("golden", "").annotate("tiffin.dev/restore-from", "golden").annotate("tiffin.dev/serve-sdk", "true");
    namespace.submit_pool(golden.open_template(), 1)?;
    namespace.submit_pool(
        member("runc", "/sandboxd --root-dir=/tmp --listen-host=0.0.0.0 &").under_runc().open_template(),
        1,
    )?;

    let time = |pool| {
        std::thread::sleep(SETTLE);
        ["golden", "runc"].into_iter().try_for_each(|pool| namespace.await_pool(pool))?;
        let mut python = Command::new("python");
        let times =
            run(python.args(["-c", include_str!("claim.py"), namespace.name(), pool, command]), "")?.success()?;
        let (claimed, done) = times.split_once(' ').context("the client has printed no times")?;
        let [claimed, done] = [claimed.parse()?, done.parse()?].map(Duration::from_secs_f64);
        Ok(Sample::time(done).note_time("until claimed", claimed))
    };
    in_turn(&namespace, ["golden", "runc"], runs, time)
}

/// The runc Sandbox has the same image, and starts with nothing.
pub fn resume(mib: usize, runs: usize) -> Result<Measured> {
    let namespace = Namespace::create("bench")?;
    let program = format!(
        "import numpy, signal; state = numpy.random.default_rng().integers(1 << 63, size={mib} << 17); print('full'); signal.pause()"
    );
    namespace.apply(sized(Spec::python("tiffin", &program)).sandbox())?;
    namespace.apply(sized(Spec::new("runc", PYTHON, &IDLE)).under_runc().sandbox())?;
    namespace.pod_of("tiffin", "")?.await_log("full")?;
    namespace.pod_of("runc", "")?;

    let time = |name| {
        let began = Instant::now();
        namespace.set_mode(name, "Suspended")?;
        namespace.kubectl(&["wait", "sandbox", name, "--for=condition=Suspended", "--timeout=5m"])?;
        let (suspended, began) = (began.elapsed(), Instant::now());
        namespace.set_mode(name, "Running")?;
        run_command(&namespace.pod_of(name, "")?)?;
        let sample = Sample::time(began.elapsed()).note_time("the suspension before", suspended);
        std::thread::sleep(SETTLE);
        Ok(sample)
    };
    in_turn(&namespace, ["tiffin", "runc"], runs, time)
}

fn in_turn<'a>(
    namespace: &Namespace,
    names: [&'a str; 2],
    runs: usize,
    time: impl FnMut(&'a str) -> Result<Sample>,
) -> Result<Measured> {
    let samples = names.into_iter().cycle().take(2 * runs).map(time).collect::<Result<Vec<_>>>()?;
    namespace.delete_sandboxes()?;
    namespace.empty().map(|()| Measured::in_turn("runc", &samples))
}
