//! A snapshot as one tar stream: its manifest, then its chunks.

use std::collections::HashMap;
use std::io::{BufWriter, Read, Write};
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, bail, ensure};
use tar::{Archive, Builder, Entries, Entry, Header};

use crate::chunk::{self, Chunk, Decoder, Encoder};
use crate::draft::carry_on;
use crate::manifest::{self, Manifest};
use crate::part::Use;
use crate::{Description, Draft, Part, Snapshot, parallel};

const DAMAGED: &str = "the archive is damaged";

/// Reads no more than the manifest.
pub fn describe(archive: impl Read) -> Result<Description> {
    Ok(read_manifest(&mut entries(&mut Archive::new(archive))?)?.description)
}

/// `room` is the most that the snapshot may take when unpacked, since a few chunks can stand for terabytes.
pub fn import(archive: impl Read, draft: &mut Draft, room: u64) -> Result<Description> {
    let mut archive = Archive::new(archive);
    let mut entries = entries(&mut archive)?;
    let manifest = read_manifest(&mut entries)?;
    let size = manifest.data_bytes();
    ensure!(
        size <= room,
        "the archive unpacks to {} MiB, and the budget for snapshots leaves room for {} MiB on the disk",
        size.div_ceil(1 << 20),
        room >> 20
    );

    let mut awaited: HashMap<Vec<u8>, Chunk> =
        manifest.chunks().map(|chunk| (chunk.name().as_bytes().to_vec(), chunk)).collect();
    let (mut arriving, mut pooled) = (Decoder::new(), Decoder::new());
    for entry in entries {
        let entry = entry.context(DAMAGED)?;
        let Some(chunk) = name(&entry).and_then(|name| awaited.remove(&name)) else {
            bail!("{DAMAGED}: it has the extra entry \"{}\"", entry.path_bytes().escape_ascii());
        };
        let verified = arriving.read(chunk, entry).with_context(|| format!("{chunk} of the archive is damaged"))?;
        draft.receive(chunk, verified.stored, &mut pooled)?;
    }
    if let Some(chunk) = awaited.values().next() {
        bail!("{DAMAGED}: {chunk} is missing");
    }
    // The end marker is two blocks, and the entries end after the first.
    archive.into_inner().read_exact(&mut [0; 512]).context("its end is missing").context(DAMAGED)?;
    draft.parts = manifest.parts;
    Ok(manifest.description)
}

/// Raw, because the library would read a long name or an extended header of any size into memory.
fn entries<R: Read>(archive: &mut Archive<R>) -> Result<Entries<'_, R>> {
    Ok(archive.entries()?.raw(true))
}

/// Only a plain file has one.
fn name(entry: &Entry<impl Read>) -> Option<Vec<u8>> {
    entry.header().entry_type().is_file().then(|| entry.path_bytes().into_owned())
}

fn read_manifest(entries: &mut Entries<impl Read>) -> Result<Manifest> {
    const FOREIGN: &str = "the archive is damaged, or is not of a tiffin snapshot";
    let entry = entries.next().context("it is empty").context(FOREIGN)?.context(FOREIGN)?;
    ensure!(name(&entry).is_some_and(|name| name == manifest::NAME.as_bytes()), "{FOREIGN}: no manifest comes first");
    Ok(Manifest::read(entry, "the archive")?.0)
}

/// Dead pages are an earlier state of the pod, so they are blanked. That renames their chunks, and the manifest comes
/// first, so such chunks are read twice.
pub fn export(snapshot: &Snapshot, archive: impl Write, cancelled: &AtomicBool) -> Result<()> {
    let mut manifest = Manifest { added_bytes: 0, ..snapshot.manifest().clone() };
    let mut chunks = Vec::new();
    for part in manifest.parts.values_mut() {
        let uses = part.uses(part.extents.iter().copied());
        let buffers = || (Decoder::new(), Vec::new());
        let renamed = parallel::map(*parallel::CORES, &uses, buffers, |(decoder, buffer), used| {
            carry_on(cancelled)?;
            let chunk = if is_whole(used) { used.0 } else { Chunk::of(blank(snapshot, used, decoder, buffer)?) };
            Ok((chunk, used.clone()))
        })?;
        *part = Part::new(part.bytes, renamed.iter().map(|(chunk, (_, extents))| (*chunk, extents.clone())).collect());
        chunks.extend(renamed);
    }
    // Equal snapshots then give equal archives.
    chunks.sort_by_key(|(chunk, _)| chunk.hash);
    chunks.dedup_by_key(|(chunk, _)| chunk.hash);

    let mut archive = Builder::new(BufWriter::with_capacity(chunk::MAX_BYTES, archive));
    append(&mut archive, manifest::NAME, [&manifest.encode()?, &[]])?;
    let (mut decoder, mut encoder, mut buffer) = (Decoder::new(), Encoder::new(), Vec::new());
    for (chunk, used) in &chunks {
        carry_on(cancelled)?;
        let stored = if *chunk == used.0 {
            snapshot.read(*chunk, &mut decoder)?.stored
        } else {
            encoder.encode(blank(snapshot, used, &mut decoder, &mut buffer)?)
        };
        append(&mut archive, &chunk.name(), stored)?;
    }
    archive.into_inner().and_then(|mut stream| stream.flush()).context("writing the archive")
}

fn is_whole((chunk, extents): &Use) -> bool {
    let mut live = vec![false; chunk.pages.into()];
    for extent in extents {
        live[extent.page.into()..][..extent.pages.into()].fill(true);
    }
    !live.contains(&false)
}

/// A chunk's plain bytes, with zeros for the pages that are not used.
fn blank<'a>(snapshot: &Snapshot, used: &Use, decoder: &mut Decoder, buffer: &'a mut Vec<u8>) -> Result<&'a [u8]> {
    let plain = snapshot.read(used.0, decoder)?.plain;
    buffer.clear();
    buffer.resize(plain.len(), 0);
    for span in used.1.iter().map(|extent| chunk::span(extent.page, extent.pages)) {
        buffer[span.clone()].copy_from_slice(&plain[span]);
    }
    Ok(buffer)
}

fn append(archive: &mut Builder<impl Write>, name: &str, [head, rest]: [&[u8]; 2]) -> Result<()> {
    let mut header = Header::new_ustar();
    header.set_size((head.len() + rest.len()) as u64);
    header.set_mode(0o600);
    header.set_uid(0);
    header.set_gid(0);
    archive.append_data(&mut header, name, head.chain(rest)).context("writing the archive")
}
