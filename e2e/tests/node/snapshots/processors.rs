//! A snapshot from a node with another processor, made by editing what its state says of this one.

use std::fs::File;
use std::io::BufReader;
use std::time::Instant;

use anyhow::Result;
use rmpv::Value;
use tiffin_bare::{Sandbox, Shelf, home};
use tiffin_vm::{Template, read_only};

use super::{restore, template};
use crate::world::{SMALL, idle};

/// Where a `kvm_cpuid_entry2` has its registers.
const EBX: usize = 16;
const ECX: usize = 20;
const EDX: usize = 24;

fn field<'a>(map: &'a mut Value, name: &str) -> &'a mut Value {
    let Value::Map(fields) = map else { panic!("{name} is not in a map") };
    &mut fields.iter_mut().find(|(key, _)| key.as_str() == Some(name)).expect(name).1
}

fn items(array: &mut Value) -> &mut [Value] {
    let Value::Array(items) = array else { panic!("{array} is no array") };
    items
}

fn register(vcpu: &mut Value, leaf: u32, offset: usize) -> &mut [u8] {
    let name = [leaf.to_le_bytes(), [0; 4]].concat();
    let found = items(&mut items(field(vcpu, "cpuid"))[1]).iter_mut().find_map(|entry| match entry {
        Value::Binary(entry) if entry.starts_with(&name) => Some(&mut entry[offset..][..4]),
        _ => None,
    });
    found.expect("the leaf is missing")
}

/// Restores the snapshot with each of its vCPUs edited.
async fn restore_as(source: &Sandbox, stored: &Template, edit: impl FnMut(&mut Value)) -> Result<Sandbox> {
    let mut state = rmpv::decode::read_value(&mut BufReader::new(read_only(&stored.state)?.into_inner::<File>()?))?;
    items(field(&mut state, "vcpus")).iter_mut().for_each(edit);
    let mut file = tempfile::tempfile()?;
    rmpv::encode::write_value(&mut file, &state)?;
    let (template, home) = (Template { state: read_only(file)?, ..stored.clone() }, home("moved")?);
    restore(source, template, home).await
}

fn refusal(restored: Result<Sandbox>) -> String {
    format!("{:#}", restored.err().expect("it was restored"))
}

#[tokio::test]
async fn s8_another_processor_is_refused_by_name_or_ten_seconds_last_ten_seconds() -> Result<()> {
    let (shelf, source) = (Shelf::new()?, idle(SMALL).await?);
    let stored = template(&shelf.save("moved", &mut source.vm.freeze().await?, None).await?)?;

    let mut offered = 0;
    let every_feature = |vcpu: &mut Value| {
        let features = register(vcpu, 7, EBX);
        offered = u32::from_le_bytes(features.try_into().unwrap());
        features.fill(0xff);
    };
    let error = refusal(restore_as(&source, &stored, every_feature).await);
    // No guest is ever offered enclaves, which are bit 2.
    assert!(error.contains("cannot load") && error.contains("lacks") && error.contains("0x7.0 ebx bit 2,"), "{error}");
    for (bit, name) in [(5, "AVX2"), (11, "RTM"), (16, "AVX512F")] {
        assert_eq!(error.contains(name), offered >> bit & 1 == 0, "{name}: {error}");
    }

    let another_vendor = |vcpu: &mut Value| {
        for (offset, letters) in [(EBX, b"Cent"), (EDX, b"aurH"), (ECX, b"auls")] {
            register(vcpu, 0, offset).copy_from_slice(letters);
        }
    };
    let error = refusal(restore_as(&source, &stored, another_vendor).await);
    assert!(error.contains("cannot load") && error.contains("CentaurHauls"), "{error}");

    // As after a reboot of the node, and as on another model.
    for factor in [1.0003, 0.5] {
        let mut claimed = 0;
        let another_rate = |vcpu: &mut Value| {
            let khz = field(vcpu, "tsc_khz");
            claimed = (khz.as_u64().unwrap() as f64 * factor) as u64;
            *khz = claimed.into();
        };
        let restored = restore_as(&source, &stored, another_rate).await;
        if restored.is_err() && factor < 1.0 {
            let error = refusal(restored);
            assert!(error.contains(&format!("TSC ran at {claimed} kHz")), "{error}");
            continue;
        }
        let restored = restored?;
        // This guest measured the true rate at its boot. So if it counts by the TSC, it shows that the claim is kept.
        let clock = restored.sh("cat /sys/devices/system/clocksource/*/current_clocksource").await?;
        let (expected, began) = (if clock == "tsc" { 10.0 / factor } else { 10.0 }, Instant::now());
        restored.sh("sleep 10").await?;
        let lasted = began.elapsed().as_secs_f64();
        assert!((0.99..1.5).contains(&(lasted / expected)), "10 s by {clock} at {claimed} kHz have lasted {lasted} s");
    }
    Ok(())
}
