//! From a frozen state to a snapshot's parts.

use std::fs::File;
use std::sync::Arc;

use anyhow::Result;
use tiffin_proto::Fd;
use tiffin_proto::monitor::{DISK_SLOT_BYTES, Inventory, Layer};
use tiffin_proto::sparse::data_ranges;
use tiffin_store::{Contents, Draft, Like, Machine, PAGE, Part, Snapshot, Source};
use tokio::task::spawn_blocking;

use super::{BLANK_DISK, MEMORY, STATE, check, disk_part, layer_part};
use crate::Frozen;
use crate::survey::{Changes, Comparison, Survey};

/// An earlier snapshot of the same family. What has not changed since is neither read nor stored again.
pub struct Base {
    pub snapshot: Snapshot,
    /// The state that it was saved from. Without it, the family has to have been loaded from the snapshot.
    pub state: Option<Frozen>,
}

impl Frozen {
    /// Adds the VM's parts to a draft. `others` are snapshots that this node has taken, for their image layers.
    /// A base of another family, or one whose state has been lost, counts as none.
    pub async fn save(
        &mut self,
        draft: Draft,
        base: Option<Base>,
        mut others: Vec<Snapshot>,
    ) -> Result<(Draft, Machine)> {
        let Inventory { size, boot_memory, layers, volumes, disks, last_disk, .. } = self.inventory.clone();
        let layers = layers.into_iter().map(|layer| layer.id).collect();
        let machine = Machine { size, boot_memory, layers, volumes, disks, last_disk };
        check(&machine)?;

        let (survey, inventory) = (Arc::new(Survey::of(self).await?), self.inventory.clone());
        let (base, changes) = match base {
            Some(Base { snapshot, state: Some(state) }) if state.is_related_to(self) => {
                others.push(snapshot.clone());
                compare(survey.clone(), state).await.ok().map(|changes| (snapshot, changes)).unzip()
            }
            Some(Base { snapshot, state: None }) if self.loaded_from() == Some(snapshot.id()) => (Some(snapshot), None),
            _ => (None, None),
        };
        let write = move || {
            let mut writer = Writer { draft, base };
            writer.add_state(&survey, changes.map_or_else(|| survey.compare(None), Ok)?)?;
            writer.add_files(&inventory, &others).map(|()| writer.draft)
        };
        let draft = spawn_blocking(write).await??;
        self.check_alive().await.map(|()| (draft, machine))
    }
}

/// The earlier state is needed no longer than this.
async fn compare(survey: Arc<Survey>, mut earlier: Frozen) -> Result<Changes> {
    let before = Survey::of(&mut earlier).await?;
    let changes = spawn_blocking(move || survey.compare(Some(&before))).await??;
    earlier.check_alive().await.map(|()| changes)
}

struct Writer {
    draft: Draft,
    base: Option<Snapshot>,
}

impl Writer {
    fn add_state(&mut self, Survey { layout, memory, disks }: &Survey, changes: Changes) -> Result<()> {
        self.add(MEMORY, memory, layout.size.memory, changes.memory)?;
        let bytes = layout.state.len() as u64;
        self.add(
            STATE,
            &layout.state,
            bytes,
            Comparison { data: Vec::from_iter(Some(0..bytes)), unchanged: Vec::new() },
        )?;
        changes
            .disks
            .into_iter()
            .try_for_each(|(slot, found)| self.add(&disk_part(slot), &disks[&slot], DISK_SLOT_BYTES, found))
    }

    fn add(&mut self, name: &str, source: &dyn Source, bytes: u64, found: Comparison) -> Result<()> {
        let like = self.base.as_ref().and_then(|base| base.part(name));
        let like = like.map(|part| Like { part, unchanged: &found.unchanged });
        self.draft.add(name, Contents { source, bytes, data: &found.data, like })
    }

    fn add_files(&mut self, inventory: &Inventory, others: &[Snapshot]) -> Result<()> {
        let (draft, base) = (&mut self.draft, self.base.as_ref());
        add_file(draft, BLANK_DISK, &inventory.blank_disk, base.and_then(|base| base.part(BLANK_DISK)))?;
        let loaded_from = base.filter(|base| inventory.snapshot.as_deref() == Some(base.id()));
        for (slot, Layer { id, file }) in inventory.layers.iter().enumerate() {
            // A layer from the snapshot got a new id. One that kept its id is the node's, whatever the snapshot holds.
            let carried = loaded_from.filter(|base| layer_ids(base).get(slot).is_some_and(|its| its != id));
            let known = carried.and_then(|base| base.part(&layer_part(slot))).or_else(|| {
                others
                    .iter()
                    .find_map(|other| other.part(&layer_part(layer_ids(other).iter().position(|its| its == id)?)))
            });
            add_file(draft, &layer_part(slot), file, known)?;
        }
        Ok(())
    }
}

fn layer_ids(snapshot: &Snapshot) -> &[String] {
    &snapshot.description().machine.layers
}

/// Adds a file that never changes. `known` has the same bytes.
pub fn add_file(draft: &mut Draft, name: &str, file: &Fd, known: Option<&Part>) -> Result<()> {
    let file: File = file.clone().into_inner()?;
    let (bytes, mut data) = (file.metadata()?.len(), data_ranges(&file, PAGE)?);
    data.iter_mut().for_each(|range| range.end = range.end.min(bytes));
    let like = known.map(|part| Like { part, unchanged: &data });
    draft.add(name, Contents { source: &file, bytes, data: &data, like })
}
