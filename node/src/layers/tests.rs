use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;

use futures::future::join_all;
use tempfile::TempDir;

use super::*;

const MIB: u64 = 1 << 20;
/// Room for two sources' layers, and not for three.
const TWO_LAYERS: u64 = 5 * MIB / 2;

fn layers(cache: &TempDir, bytes: u64) -> Layers {
    let layer_budget = Budget { bytes, percent_to_leave_free: 0 };
    Layers::new(cache.path(), Options { layer_budget, convert_on_pull: false, containerd_address: String::new() })
}

/// An empty cache, and directories of one MiB each.
fn world<const N: usize>() -> (TempDir, [TempDir; N]) {
    let sources = [(); N].map(|()| TempDir::new().unwrap());
    sources.iter().for_each(|source| fs::write(source.path().join("file"), "contents".repeat(1 << 17)).unwrap());
    (TempDir::new().unwrap(), sources)
}

async fn open(layers: &Layers, source: &TempDir) -> File {
    layers.get(source.path()).await.unwrap().file.into_inner().unwrap()
}

/// Also unlocks, since a process that another test is starting may have the descriptor for a moment.
async fn use_briefly(layers: &Layers, source: &TempDir) {
    open(layers, source).await.unlock().unwrap();
}

/// Waits out such a moment.
async fn await_kept<const N: usize>(layers: &Layers, sources: &[TempDir; N], expected: [bool; N]) {
    let kept = || sources.each_ref().map(|source| layers.store.entry(source.path()).unwrap().exists());
    for _ in 0..500 {
        layers.collect().unwrap();
        if kept() == expected {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    assert_eq!(kept(), expected);
}

#[tokio::test]
async fn a_layer_is_converted_once_and_goes_with_its_directory() {
    let (cache, [source]) = world();
    let layers = layers(&cache, TWO_LAYERS);
    let mut files = join_all((0..20).map(|_| open(&layers, &source))).await;
    layers.collect().unwrap();
    let mut last = open(&layers, &source).await;
    assert!(files.iter().all(|file| file.metadata().unwrap().ino() == last.metadata().unwrap().ino()));
    assert!(files[0].write_all(b"x").is_err());

    source.close().unwrap();
    layers.collect().unwrap();
    assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0);
    let mut bytes = Vec::new();
    last.read_to_end(&mut bytes).unwrap();
    assert!(bytes.windows(8).any(|window| window == b"contents"));
}

#[tokio::test]
async fn the_least_recently_used_layer_goes_first() {
    let (cache, sources) = world::<3>();
    let layers = layers(&cache, TWO_LAYERS);
    for index in [0, 1, 2, 0, 2] {
        use_briefly(&layers, &sources[index]).await;
    }
    await_kept(&layers, &sources, [true, false, true]).await;
}

#[tokio::test]
async fn an_open_layer_is_in_use_even_for_a_new_daemon() {
    let (cache, sources) = world::<2>();
    let before = layers(&cache, 0);
    let file = open(&before, &sources[0]).await;
    use_briefly(&before, &sources[1]).await;
    drop(before);

    let after = layers(&cache, 0);
    await_kept(&after, &sources, [true, false]).await;
    drop(file);
    await_kept(&after, &sources, [false, false]).await;
}

#[tokio::test]
async fn a_layer_that_was_converted_anew_does_not_pass_for_the_old_one() {
    let (cache, sources) = world::<1>();
    let layers = layers(&cache, 0);
    let old = layers.get(sources[0].path()).await.unwrap().id;
    assert!(layers.find(&old).is_some() && layers.find(&format!("./{old}")).is_none());
    await_kept(&layers, &sources, [false]).await;
    let _new = layers.get(sources[0].path()).await.unwrap();
    assert!(layers.find(&old).is_none());
}

#[tokio::test]
async fn a_full_disk_keeps_no_unused_layer() {
    let (cache, sources) = world::<1>();
    let mut layers = layers(&cache, u64::MAX);
    use_briefly(&layers, &sources[0]).await;
    layers.options.layer_budget.percent_to_leave_free = 100;
    await_kept(&layers, &sources, [false]).await;
}

#[tokio::test]
async fn a_pull_converts_only_what_fits() {
    let (cache, sources) = world::<2>();
    let layers = layers(&cache, TWO_LAYERS);
    layers.convert_ahead(sources[0].path(), MIB).await.unwrap();
    layers.convert_ahead(sources[1].path(), TWO_LAYERS + 1).await.unwrap();
    assert_eq!(sources.map(|source| layers.store.entry(source.path()).unwrap().exists()), [true, false]);
}

#[tokio::test]
async fn e8_only_an_absolute_directory_is_taken() {
    let (cache, []) = world();
    for path in ["src", "--help", "/dev/null"] {
        let error = layers(&cache, 0).get(Path::new(path)).await.unwrap_err();
        assert!(error.to_string().contains(path), "{error}");
    }
}
