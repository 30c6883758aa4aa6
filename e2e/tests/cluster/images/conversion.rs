//! When layers are converted, how often, and how long they are kept.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;
use tiffin_e2e::{
    BUSYBOX, Namespace, PYTHON, Pod, Spec, container, eventually, node, scenario, scenario_alone, short_or_long,
};
use tiffin_image::Blob;

use super::published::{Published, lab_image, layer};
use super::setting::{Hold, Setting};

const SLOW: &str = "still being converted";

/// A layer with a file of this name, by which `stored` finds it, and 1 MiB besides.
fn marked(namespace: &Namespace, mark: &str) -> Result<Blob> {
    layer(&format!("touch {mark} {}; head -c 1M /dev/urandom >{mark}.data", namespace.name()))
}

fn publish_marked(namespace: &Namespace, mark: &str) -> Result<Published> {
    Published::new(namespace, mark, &lab_image("busybox")?.layer(marked(namespace, mark)?))
}

/// The folders of the converted layers that have this mark.
fn stored(namespace: &Namespace, mark: &str) -> Result<Vec<String>> {
    let has = format!("[ -e $it/source/{} -a -e $it/source/{mark} -a -e $it/layer.erofs ]", namespace.name());
    let folders = node::sh(&format!("for it in /var/lib/tiffin/layers/*; do ! {has} || echo $it; done"))?;
    Ok(folders.lines().map(String::from).collect())
}

fn await_stored(namespace: &Namespace, mark: &str, count: usize) -> Result<()> {
    eventually(&format!("{count} layers marked {mark}"), || {
        let folders = stored(namespace, mark)?;
        ensure!(folders.len() == count, "there are {folders:?}");
        Ok(())
    })
}

fn assert_succeeds(pod: &Pod) -> Result<()> {
    let status = pod.ended()?;
    assert_eq!(status["phase"], "Succeeded", "{}: {status}", pod.name());
    Ok(())
}

#[test]
fn a_pull_starts_the_one_conversion_that_all_pods_wait_for() -> Result<()> {
    scenario_alone("convert-once", |namespace| {
        let (hold, image) = (Hold::start()?, publish_marked(namespace, "held")?);
        image.pull()?;
        hold.await_one_with_nice(19)?;

        let spec = |number| image.pod(&format!("pod-{number}"), "test $(wc -c </held.data) = 1048576");
        let pods = namespace.submit_all((0..short_or_long(2, 20)).map(spec))?;
        assert_succeeds(&namespace.submit(spec(0).control())?)?;
        for pod in &pods {
            assert!(pod.event(SLOW)?.contains(&image.reference));
        }
        hold.await_one_with_nice(0)?;
        hold.release()?;
        pods.iter().try_for_each(assert_succeeds)?;
        assert_eq!(hold.conversions()?, 1);
        Ok(())
    })
}

#[test]
fn images_on_one_base_store_it_once() -> Result<()> {
    scenario("one-base", |namespace| {
        let base = lab_image("busybox")?.layer(marked(namespace, "base")?);
        let publish = |number: usize| {
            let top = layer(&format!("touch {}; echo {number} >top", namespace.name()))?;
            Published::new(namespace, &number.to_string(), &base.clone().layer(top))
        };
        let images = (0..short_or_long(2, 50)).map(publish).collect::<Result<Vec<_>>>()?;
        let containers = Vec::from_iter(images.iter().enumerate().map(|(number, image)| {
            image.container(&format!("image-{number}"), &format!("test -e /base; test $(cat /top) = {number}"))
        }));
        let pod = |(number, some)| Spec::idle(&format!("pod-{number}")).with("containers", some);
        let specs = Vec::from_iter(containers.chunks(10).enumerate().map(pod));
        let control = specs[0].control();
        namespace.submit_all(specs.into_iter().chain([control]))?.iter().try_for_each(assert_succeeds)?;
        assert_eq!([stored(namespace, "base")?.len(), stored(namespace, "top")?.len()], [1, images.len()]);
        Ok(())
    })
}

#[test]
#[ignore = "long"]
fn a_conversion_may_outlast_the_cri_timeout() -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(30);
    scenario_alone("cri-timeout", |namespace| {
        let (hold, image) = (Hold::start()?, publish_marked(namespace, "held")?);
        let _timeout = Setting::cri_timeout(TIMEOUT.as_secs())?;
        let hook = json!({"exec": {"command": ["sh", "-c", "echo ran >/hooked"]}});
        let hooked = image.idle("hooked").with_main("lifecycle", json!({"postStart": hook}));
        let (control, hooked) = (namespace.submit(hooked.control())?, namespace.submit(hooked)?);
        let (job, unwanted) =
            (namespace.submit(image.pod("job", "ls /held"))?, namespace.submit(image.idle("unwanted"))?);
        for pod in [&hooked, &job, &unwanted] {
            pod.event(SLOW)?;
        }
        let waiting = Instant::now();
        unwanted.ready()?.delete()?;
        std::thread::sleep(TIMEOUT.saturating_sub(waiting.elapsed()));

        hold.release()?;
        assert_succeeds(&job)?;
        assert_eq!(job.logs("main")?, "/held");
        let hooked = hooked.ready()?;
        for pod in [hooked.fork("clone")?, hooked, control.ready()?] {
            assert_eq!(pod.sh("cat /hooked")?, "ran");
        }
        assert_eq!(hold.conversions()?, 1);
        Ok(())
    })
}

#[test]
#[ignore = "long"]
fn unused_layers_are_collected_within_the_budget() -> Result<()> {
    scenario_alone("budget", |namespace| {
        // These would take long to convert again for the next test.
        let keep = |(name, image)| container(name, image, &["sleep", "86400"]);
        namespace
            .start(Spec::idle("keeper").with("containers", [("python", PYTHON), ("busybox", BUSYBOX)].map(keep)))?;
        let [open, old, recent] = ["open", "old", "recent"].map(|mark| publish_marked(namespace, mark));
        let (open, old, recent) = (open?, old?, recent?);
        let source = namespace.start(open.idle("source"))?;
        let clone = source.fork("clone")?;
        source.delete()?;
        for (name, image) in [("first", &recent), ("second", &old), ("third", &recent)] {
            let pod = namespace.submit(image.pod(name, "true"))?;
            assert_succeeds(&pod)?;
            pod.delete()?;
        }

        let _budget = Setting::layer_budget("1.5 MiB")?;
        await_stored(namespace, "old", 0)?;
        let (kept, held) = (stored(namespace, "recent")?, stored(namespace, "open")?);
        assert_eq!([kept.len(), held.len()], [1, 1]);
        assert_eq!(clone.sh("wc -c </open.data")?, "1048576");

        drop(recent);
        eventually("a layer to go with its image", || node::sh(&format!("test ! -e {}", kept[0])))?;
        assert_succeeds(&namespace.submit(old.pod("again", "test -e /old"))?)
    })
}
