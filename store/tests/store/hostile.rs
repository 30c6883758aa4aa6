//! Archives whose hashes are right, and whose contents are not.

use std::io::{self, Read};

use anyhow::Result;
use fastrand::Rng;
use rmpv::Value;
use tiffin_store::Reader;

use crate::world::*;

const HEADER: usize = 44;

fn memory() -> Vec<u8> {
    [prose(1, PAGE), vec![0; PAGE], prose(2, PAGE + 9)].concat()
}

/// A manifest, and one compressed chunk of three pages in two extents.
fn sample() -> Result<Entries> {
    let world = World::new()?;
    entries(&world.export(&world.save("sample", &memory(), None)?)?)
}

fn reseal(manifest: &mut [u8]) {
    let hash = blake3::hash(&manifest[HEADER..]);
    manifest[12..HEADER].copy_from_slice(hash.as_bytes());
}

fn field<'a>(mut value: &'a mut Value, path: &str) -> &'a mut Value {
    for step in path.split('/') {
        value = match value {
            Value::Map(fields) => &mut fields.iter_mut().find(|(name, _)| name.as_str() == Some(step)).unwrap().1,
            Value::Array(items) => &mut items[step.parse::<usize>().unwrap()],
            _ => panic!("{path} is not there"),
        };
    }
    value
}

fn edited(edit: impl FnOnce(&mut Value)) -> Result<Vec<u8>> {
    let mut entries = sample()?;
    let manifest = &mut entries[0].1;
    let mut body = rmpv::decode::read_value(&mut &manifest.split_off(HEADER)[..])?;
    edit(&mut body);
    rmpv::encode::write_value(manifest, &body)?;
    reseal(manifest);
    tar(&entries)
}

fn extent(numbers: [u64; 4]) -> Value {
    numbers.into_iter().collect()
}

#[test]
fn each_impossible_field_is_refused() -> Result<()> {
    let world = World::new()?;
    let deep = (0..100).fold(Value::Nil, |inner, _| Value::Array(vec![inner]));
    let empty = Value::Array(vec![0.into(), Value::Array(Vec::new()), Value::Array(Vec::new())]);
    for (path, value, cause) in [
        ("parts/memory/bytes", Value::from((1u64 << 40) + 1), "1 TiB"),
        ("parts/memory/bytes", (3 * PAGE).into(), "leaves the part"),
        ("parts/memory/chunks/0/pages", 0.into(), "claims 0 pages"),
        ("parts/memory/chunks/0/pages", 257.into(), "claims 257 pages"),
        ("parts/memory/chunks/0/pages", 4.into(), "cut short"),
        ("parts/memory/extents/1", extent([0, 2, 0, 1]), "starts before"),
        ("parts/memory/extents/1", extent([2, 0, 0, 1]), "is empty"),
        ("parts/memory/extents/1", extent([2, 2, 1, 1]), "has no chunk"),
        ("parts/memory/extents/1", extent([2, 2, 0, 2]), "leaves its chunk"),
        ("parts/memory/extents/1", extent([2, 65535, 0, 65535]), "leaves its chunk"),
        ("parts/memory/extents/1", extent([u32::MAX.into(), 2, 0, 1]), "leaves the part"),
        ("parts/memory/extents/1", extent([u64::MAX, 2, 0, 1]), "invalid value"),
        ("parts/memory/extents", Value::Array(Vec::new()), "does not use"),
        ("parts/memory", Value::Map(vec![("new".into(), deep)]), "depth"),
        ("parts", Value::Map(vec![("twin".into(), empty.clone()); 2]), "a name of its own"),
        ("parts", Value::Map((0..4097).map(|n| (n.to_string().into(), empty.clone())).collect()), "at most 4096"),
        ("description", vec![0u8; 5 * MIB].into(), "4 MiB"),
    ] {
        assert_fails(world.import("copy", &edited(|body| *field(body, path) = value)?[..]), &["damaged", cause]);
    }
    let twice = edited(|body| {
        let chunk = field(body, "parts/memory/chunks/0").clone();
        *field(body, "parts/memory/chunks") = Value::Array(vec![chunk; 2]);
    });
    assert_fails(world.import("copy", &twice?[..]), &["twice"]);
    let two_lengths = edited(|body| {
        let before = field(body, "parts/memory").clone();
        *field(body, "parts/memory/chunks/0/pages") = 4.into();
        *field(body, "parts") =
            Value::Map(vec![("a".into(), field(body, "parts/memory").clone()), ("b".into(), before)]);
    });
    assert_fails(world.import("copy", &two_lengths?[..]), &["two lengths"]);
    assert!(world.is_empty()?);
    Ok(())
}

#[test]
fn a_new_field_is_passed_over_and_a_new_version_is_named() -> Result<()> {
    let world = World::new()?;
    let extended = edited(|body| {
        let Value::Map(fields) = body else { panic!("the body has no named fields") };
        fields.push(("later".into(), true.into()));
    });
    assert_eq!(unpack(&world.import("copy", &extended?[..])?, "memory")?, memory());
    let mut newer = sample()?;
    newer[0].1[8] = 2;
    assert_fails(world.import("newer", &tar(&newer)?[..]), &["version 2", "version 1"]);
    Ok(())
}

#[test]
fn nothing_small_grows_large() -> Result<()> {
    let world = World::new()?;
    let repeated = edited(|body| {
        *field(body, "parts/memory/bytes") = (1u64 << 40).into();
        *field(body, "parts/memory/chunks/0/pages") = 256.into();
        *field(body, "parts/memory/extents") = (0..1 << 20).map(|at| extent([at * 256, 256, 0, 0])).collect();
    });
    assert_fails(world.import("copy", &repeated?[..]), &["unpacks to 1048576 MiB"]);

    let mut bomb = sample()?;
    bomb[1].1 = [b"TFCK\x01\0\0\0", &lz4_flex::block::compress(&vec![0; 2 * MIB])[..]].concat();
    assert_fails(world.import("copy", &tar(&bomb)?[..]), &["damaged", "too small"]);

    // Entries that claim a terabyte, and have it.
    let manifest = &sample()?[0].1;
    for (kind, cause) in [(b'0', "too long"), (b'L', "no manifest"), (b'x', "no manifest"), (b'S', "no manifest")] {
        let mut header = tar::Header::new_gnu();
        header.set_path("manifest")?;
        header.set_entry_type(tar::EntryType::new(kind));
        header.set_size(1 << 40);
        header.set_cksum();
        assert_fails(world.import("copy", header.as_bytes().chain(&manifest[..]).chain(io::repeat(1))), &[cause]);
    }
    assert!(world.is_empty()?);
    Ok(())
}

#[test]
fn an_extra_entry_is_refused_and_never_becomes_a_file() -> Result<()> {
    let (world, sample) = (World::new()?, sample()?);
    let absolute = world.root.path().join("escaped").display().to_string();
    for name in ["../../../escaped", &absolute, "manifest", &sample[1].0, &"0".repeat(64)] {
        let entries = [&sample[..], &[(name.into(), sample[1].1.clone())]].concat();
        assert_fails(world.import("copy", &tar(&entries)?[..]), &["extra entry", name]);
        assert!(world.is_empty()?);
    }
    Ok(())
}

fn mutate(bytes: &mut Vec<u8>, from: usize, rng: &mut Rng) {
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(from..bytes.len());
        match rng.u8(..5) {
            0 => bytes[at] ^= 1 << rng.u8(..8),
            1 => bytes[at] = rng.u8(..),
            // The markers of MessagePack's longest numbers, strings, arrays and maps.
            2 => bytes[at] = rng.choice([0xc6, 0xcf, 0xdb, 0xdd, 0xdf, 0xff]).unwrap(),
            3 => bytes.insert(at, rng.u8(..)),
            _ => drop(bytes.remove(at)),
        }
    }
}

#[test]
fn a_mutated_archive_is_refused_or_whole() -> Result<()> {
    let (world, sample, mut rng) = (World::new()?, sample()?, Rng::with_seed(11));
    let (mut refused, mut taken) = (0, 0);
    for round in 0..6000 {
        let (mut entries, resealed) = (sample.clone(), round % 3 == 0);
        if resealed {
            mutate(&mut entries[0].1, HEADER, &mut rng);
            reseal(&mut entries[0].1);
        } else if round % 3 == 1 {
            mutate(&mut entries[1].1, 0, &mut rng);
        }
        let mut archive = tar(&entries)?;
        if round % 3 == 2 {
            mutate(&mut archive, 0, &mut rng);
        }
        if let Ok(snapshot) = world.import("copy", &archive[..]) {
            // A resealed manifest may well describe another snapshot, which then must be a sound one.
            assert!(resealed || unpack(&snapshot, "memory")? == memory(), "round {round}");
            if snapshot.part("memory").is_some() {
                read_at(&mut Reader::open(snapshot.pin()?)?, "memory", &mut [0; 8 * PAGE], 0)?;
            }
            world.export(&world.get("copy")?)?;
            world.store.remove(TEAM, "copy")?;
            taken += 1;
        } else {
            refused += 1;
        }
        assert!(world.is_empty()?, "round {round}");
    }
    assert!(refused > 3000 && taken > 50, "{refused} refused, {taken} taken");
    Ok(())
}
