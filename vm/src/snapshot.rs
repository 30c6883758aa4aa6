//! From a frozen state to the parts of a stored snapshot, and from those to a template.

use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use tiffin_proto::Fd;
use tiffin_proto::monitor::*;
use tiffin_proto::sparse::data_ranges;
use tiffin_store::{Contents, Draft, Like, Machine, PAGE, Part, Snapshot, Source};

use crate::survey::{Comparison, Survey};
use crate::{Frozen, files, random};

const MEMORY: &str = "memory";
const STATE: &str = "state";
const BLANK_DISK: &str = "blank-disk";
/// A template travels in one message, with a descriptor for each.
const MAX_LAYERS_AND_DISKS: usize = 245;

/// An earlier snapshot of the same family. What has not changed since is neither read nor stored again.
pub struct Base {
    pub snapshot: Snapshot,
    /// The state that it was saved from. Without it, the family has to have been loaded from the snapshot.
    pub state: Option<Frozen>,
}

impl Frozen {
    /// Adds the VM's parts to a draft. `others` are snapshots that this node has taken, for their image layers.
    pub async fn save(&mut self, draft: Draft, base: Option<Base>, others: Vec<Snapshot>) -> Result<(Draft, Machine)> {
        let Inventory { size, boot_memory, layers, volumes, disks, last_disk, .. } = self.inventory.clone();
        let layers = layers.into_iter().map(|layer| layer.id).collect();
        let machine = Machine { size, boot_memory, layers, volumes, disks, last_disk };
        check(&machine)?;
        let (snapshot, before) = self.relate(base).await.unzip();
        let (mut state, earlier) = before.flatten().unzip();
        let (survey, inventory) = (Survey::of(self).await?, self.inventory.clone());
        let mut writer = Writer { draft, base: snapshot };
        let write = move || writer.write(&survey, earlier.as_ref(), &inventory, &others).map(|()| writer.draft);
        let draft = tokio::task::spawn_blocking(write).await??;
        for frozen in state.iter_mut().chain([self]) {
            frozen.check_alive().await?;
        }
        Ok((draft, machine))
    }

    /// A base of another family, or one whose state has been lost, is no base.
    async fn relate(&self, base: Option<Base>) -> Option<(Snapshot, Option<(Frozen, Survey)>)> {
        let Base { snapshot, state } = base?;
        let Some(mut state) = state else { return (self.loaded_from()? == snapshot.id()).then_some((snapshot, None)) };
        let survey = Survey::of(&mut state).await.ok().filter(|_| state.is_related_to(self))?;
        Some((snapshot, Some((state, survey))))
    }
}

struct Writer {
    draft: Draft,
    base: Option<Snapshot>,
}

impl Writer {
    fn write(
        &mut self,
        now: &Survey,
        before: Option<&Survey>,
        inventory: &Inventory,
        others: &[Snapshot],
    ) -> Result<()> {
        let (state, memory) = (&now.layout.state, now.memory.compare(before.map(|before| &before.memory))?);
        self.add(MEMORY, &now.memory, inventory.size.memory, memory)?;
        self.add(
            STATE,
            state,
            state.len() as u64,
            Comparison { data: whole(state.len() as u64), unchanged: Vec::new() },
        )?;
        for (&slot, disk) in &now.disks {
            // A disk that the earlier state lacks is not in its snapshot either.
            let comparison = disk.compare(before.and_then(|before| before.disks.get(&slot)));
            self.add(&disk_part(slot), disk, DISK_SLOT_BYTES, comparison)?;
        }
        let (draft, base) = (&mut self.draft, self.base.as_ref());
        add_file(draft, BLANK_DISK, &inventory.blank_disk, base.and_then(|base| base.part(BLANK_DISK)))?;
        for (slot, Layer { id, file }) in inventory.layers.iter().enumerate() {
            let known = match before {
                Some(_) => base.and_then(|base| layer(base, id)),
                // The family has each layer of the snapshot that it was loaded from in the same slot.
                None => base
                    .filter(|base| slot < base.description().machine.layers.len())
                    .and_then(|base| base.part(&layer_part(slot))),
            };
            let known = known.or_else(|| others.iter().find_map(|other| layer(other, id)));
            add_file(draft, &layer_part(slot), file, known)?;
        }
        Ok(())
    }

    fn add(&mut self, name: &str, source: &dyn Source, bytes: u64, found: Comparison) -> Result<()> {
        let like = self.base.as_ref().and_then(|base| base.part(name));
        let like = like.map(|part| Like { part, unchanged: &found.unchanged });
        self.draft.add(name, Contents { source, bytes, data: &found.data, like })
    }
}

/// Adds a file that never changes. `known` has the same bytes.
pub fn add_file(draft: &mut Draft, name: &str, file: &Fd, known: Option<&Part>) -> Result<()> {
    let file: File = file.clone().into_inner()?;
    let (bytes, mut data) = (file.metadata()?.len(), data_ranges(&file, PAGE)?);
    data.iter_mut().for_each(|range| range.end = range.end.min(bytes));
    let like = known.map(|part| Like { part, unchanged: &data });
    draft.add(name, Contents { source: &file, bytes, data: &data, like })
}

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

/// The monitor checks the rest.
fn check(machine: &Machine) -> Result<()> {
    let Machine { layers, volumes, disks, last_disk, .. } = machine;
    ensure!(
        layers.len() + disks.len() <= MAX_LAYERS_AND_DISKS,
        "a snapshot holds at most {MAX_LAYERS_AND_DISKS} image layers, containers and emptyDir volumes"
    );
    let fits = layers.len() <= IMAGE_SLOTS.into() && volumes.len() <= VOLUME_SLOTS.into() && disks.len() <= MAX_DISKS;
    let has_slots = *last_disk < DISK_SLOTS && disks.values().all(|slot| slot <= last_disk);
    ensure!(fits && has_slots, "it names a disk or a device that no VM has");
    Ok(())
}

fn layer<'a>(snapshot: &'a Snapshot, id: &str) -> Option<&'a Part> {
    snapshot.part(&layer_part(snapshot.description().machine.layers.iter().position(|its| its == id)?))
}

fn layer_part(slot: usize) -> String {
    format!("layer {slot}")
}

fn disk_part(slot: u32) -> String {
    format!("disk {slot}")
}

fn whole(bytes: u64) -> Vec<Range<u64>> {
    Vec::from_iter(Some(0..bytes))
}
