//! From a snapshot's parts to a template.

use anyhow::{Context, Result};
use tiffin_proto::Fd;
use tiffin_proto::monitor::{Inventory, Layer, Template};
use tiffin_store::{Machine, Part, Snapshot};

use super::{BLANK_DISK, MEMORY, STATE, check, disk_part, layer_part};
use crate::{files, random};

/// Verifies the parts into files that any number of monitors can load. It blocks. `on_node` gives the image layers
/// that the node has already, and `make_room` is asked for the bytes of all the rest.
pub fn unpack(
    snapshot: &Snapshot,
    on_node: impl Fn(&str) -> Option<Layer>,
    make_room: impl FnOnce(u64) -> Result<()>,
) -> Result<Template> {
    let machine = snapshot.description().machine.clone();
    check(&machine)?;
    let Machine { size, boot_memory, layers, volumes, disks, last_disk } = machine;
    let layers = Vec::from_iter(layers.iter().map(|id| on_node(id)).enumerate());
    let lacking = layers.iter().filter(|(_, layer)| layer.is_none()).map(|(slot, _)| layer_part(*slot));
    let names = [MEMORY, STATE, BLANK_DISK].map(String::from).into_iter().chain(disks.values().copied().map(disk_part));
    make_room(names.chain(lacking).filter_map(|name| snapshot.part(&name)).map(Part::data_bytes).sum())?;

    let layer = |(slot, layer)| match layer {
        Some(layer) => Ok(layer),
        // A snapshot's word for what its layer is must not pass for the node's.
        None => Ok(Layer { id: hex::encode(random::<16>()?), file: unpack_file(snapshot, &layer_part(slot))? }),
    };
    let layers: Vec<_> = layers.into_iter().map(layer).collect::<Result<_>>()?;
    let disk = |&slot| Ok((slot, unpack_file(snapshot, &disk_part(slot))?));
    Ok(Template {
        memory: unpack_file(snapshot, MEMORY)?,
        state: unpack_file(snapshot, STATE)?,
        disks: disks.values().map(disk).collect::<Result<_>>()?,
        inventory: Inventory {
            size,
            boot_memory,
            layers,
            volumes,
            disks,
            last_disk,
            blank_disk: unpack_file(snapshot, BLANK_DISK)?,
            family: 0,
            snapshot: Some(snapshot.id().into()),
        },
    })
}

pub fn unpack_file(snapshot: &Snapshot, name: &str) -> Result<Fd> {
    let file = files::disk_layer()?;
    snapshot.unpack(name, &file).with_context(|| format!("cannot unpack its {name}"))?;
    files::read_only(file)
}
