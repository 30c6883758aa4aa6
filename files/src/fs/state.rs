//! What a clone's server inherits: ids, paths and identities. It grants nothing, and is hostile input when loaded.
//!
//! After the header come MessagePack values: the last handle's number, then the shares, the nodes and the handles,
//! each as a count and that many records. A change to a record's fields needs a new version.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use fuse_backend_rs::abi::fuse_abi::ROOT_ID;
use rmp_serde::encode::write;
use rmp_serde::from_read;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::FileSystem;
use super::handles::MAX_HANDLES;
use super::host::stat;
use super::message::check_name;
use super::nodes::{MAX_IDLE_NODES, Node};
use super::shares::{MAX_SHARES, Share};

const HEADER: &[u8] = b"tiffin-files 1\n";
/// The table is trimmed between requests, so it can be over its limit by one listing.
const MAX_NODES: usize = 2 * MAX_IDLE_NODES + MAX_HANDLES;
const MAX_BYTES: u64 = 64 << 20;

impl FileSystem {
    pub fn save(&self, file: File) -> Result<()> {
        let mut output = BufWriter::with_capacity(64 << 10, file);
        output.write_all(HEADER)?;
        write(&mut output, &self.handles.last_number)?;
        write_list(&mut output, self.shares.iter())?;
        write_list(&mut output, self.nodes.iter())?;
        write_list(&mut output, self.handles.open.iter())?;
        Ok(output.flush()?)
    }

    pub fn load(&mut self, file: &File) -> Result<()> {
        let length = stat(file, c"")?.stx_size;
        ensure!(length <= MAX_BYTES, "the inherited state is larger than {} MiB", MAX_BYTES >> 20);
        let mut bytes = vec![0; length as usize];
        // Not by its offset, which other clones share.
        file.read_exact_at(&mut bytes, 0)?;
        let records = bytes.strip_prefix(HEADER).context("the inherited state is of an unknown version")?;
        self.decode(records).context("the inherited state is damaged")
    }

    fn decode(&mut self, mut input: &[u8]) -> Result<()> {
        self.handles.last_number = from_read(&mut input)?;
        for share in read_list::<Share>(&mut input, MAX_SHARES)? {
            let share = share?;
            check_name(&share.name).context("a share's name")?;
            self.shares.push(share);
        }
        for node in read_list::<(u64, Node)>(&mut input, MAX_NODES)? {
            let (id, node) = node?;
            check_name(&node.name).context("a file's name")?;
            ensure!(id > ROOT_ID && usize::from(node.share) < self.shares.len(), "node {id} is in no share");
            self.nodes.insert(id, node);
        }
        self.handles.open = read_list(&mut input, MAX_HANDLES)?.collect::<Result<_>>()?;
        ensure!(input.is_empty(), "it goes on after its end");
        Ok(())
    }
}

fn write_list(output: &mut impl Write, mut records: impl ExactSizeIterator<Item: Serialize>) -> Result<()> {
    write(output, &records.len())?;
    Ok(records.try_for_each(|record| write(output, &record))?)
}

fn read_list<T: DeserializeOwned>(input: &mut &[u8], most: usize) -> Result<impl Iterator<Item = Result<T>>> {
    let count: usize = from_read(&mut *input)?;
    ensure!(count <= most, "a list of {count} is over the limit of {most}");
    Ok((0..count).map(|_| Ok(from_read(&mut *input)?)))
}
