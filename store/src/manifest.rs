//! The file that says what a snapshot holds. One that is read is hostile.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::io::Read;

use anyhow::{Context, Result, ensure};
use serde::de::{self, DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::chunk::Chunk;
use crate::{Description, Part};

pub const NAME: &str = "manifest";

const MAGIC: &[u8; 8] = b"TIFFINSN";
const VERSION: u32 = 1;

const MAX_BODY_BYTES: usize = 128 << 20;
/// Descriptions and parts take far more room decoded than encoded, so they have limits of their own.
const MAX_DESCRIPTION_BYTES: usize = 4 << 20;
const MAX_PARTS: usize = 4096;
const MAX_DEPTH: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// Shows a manifest that lies in another snapshot's directory.
    pub id: String,
    /// What the chunks that were new take on the disk.
    pub added_bytes: u64,
    #[serde(with = "nested")]
    pub description: Description,
    #[serde(deserialize_with = "parts")]
    pub parts: BTreeMap<String, Part>,
}

impl Manifest {
    pub fn encode(&self) -> Result<Vec<u8>> {
        ensure!(self.parts.len() <= MAX_PARTS, "a snapshot has at most {MAX_PARTS} parts");
        let body = rmp_serde::to_vec_named(self)?;
        ensure!(body.len() <= MAX_BODY_BYTES, "the manifest would take more than {} MiB", MAX_BODY_BYTES >> 20);
        Ok(seal(&body))
    }

    /// Gives the file's bytes too. `owner` is for errors.
    pub fn read(mut from: impl Read, owner: &str) -> Result<(Self, Vec<u8>)> {
        let damaged = || format!("the manifest of {owner} is damaged");
        let mut file = Vec::new();
        from.by_ref().take(MAGIC.len() as u64 + 4).read_to_end(&mut file).with_context(damaged)?;
        let version = file.strip_prefix(MAGIC).and_then(|rest| rest.try_into().ok()).map(u32::from_le_bytes);
        let version = version.filter(|&version| version > 0).context("its header is unknown").with_context(damaged)?;
        ensure!(
            version == VERSION,
            "the manifest of {owner} has format version {version}, and this tiffin reads up to version {VERSION}: \
             a newer one wrote it, or it is damaged"
        );
        let start = file.len();
        from.take((blake3::OUT_LEN + MAX_BODY_BYTES) as u64 + 1).read_to_end(&mut file).with_context(damaged)?;
        Ok((Self::verify(&file[start..]).with_context(damaged)?, file))
    }

    fn verify(hash_and_body: &[u8]) -> Result<Self> {
        let (hash, body) = hash_and_body.split_first_chunk::<{ blake3::OUT_LEN }>().context("it is cut short")?;
        ensure!(body.len() <= MAX_BODY_BYTES, "it is too long");
        ensure!(blake3::hash(body) == *hash, "its contents do not match its hash");
        let manifest: Self = decode(body)?;
        let mut lengths = HashMap::new();
        for (name, part) in &manifest.parts {
            part.validate().with_context(|| format!("part {name:?}"))?;
            for chunk in &part.chunks {
                ensure!(*lengths.entry(chunk.hash).or_insert(chunk.pages) == chunk.pages, "{chunk} has two lengths");
            }
        }
        Ok(manifest)
    }

    /// A chunk that several parts use comes once for each.
    pub fn chunks(&self) -> impl Iterator<Item = Chunk> {
        self.parts.values().flat_map(|part| part.chunks.iter().copied())
    }

    pub fn data_bytes(&self) -> u64 {
        self.parts.values().map(Part::data_bytes).sum()
    }
}

/// Puts the header before a body.
pub fn seal(body: &[u8]) -> Vec<u8> {
    [MAGIC, &VERSION.to_le_bytes()[..], blake3::hash(body).as_bytes(), body].concat()
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, rmp_serde::decode::Error> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
    decoder.set_max_depth(MAX_DEPTH);
    T::deserialize(&mut decoder)
}

fn parts<'de, D: Deserializer<'de>>(decoder: D) -> Result<BTreeMap<String, Part>, D::Error> {
    struct Parts;

    impl<'de> Visitor<'de> for Parts {
        type Value = BTreeMap<String, Part>;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            write!(formatter, "at most {MAX_PARTS} parts, each with a name of its own")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut parts = BTreeMap::new();
            while let Some((name, part)) = map.next_entry()? {
                if parts.insert(name, part).is_some() || parts.len() > MAX_PARTS {
                    return Err(de::Error::invalid_value(de::Unexpected::Map, &self));
                }
            }
            Ok(parts)
        }
    }

    decoder.deserialize_map(Parts)
}

/// The description is MessagePack inside a byte string, so that its size is known before it is decoded.
mod nested {
    use serde::{Serializer, ser};

    use super::*;

    const TOO_LONG: &str = "the pod's description takes more than 4 MiB";

    pub fn serialize<S: Serializer>(description: &Description, encoder: S) -> Result<S::Ok, S::Error> {
        match rmp_serde::to_vec_named(description).map_err(ser::Error::custom)? {
            bytes if bytes.len() > MAX_DESCRIPTION_BYTES => Err(ser::Error::custom(TOO_LONG)),
            bytes => encoder.serialize_bytes(&bytes),
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(decoder: D) -> Result<Description, D::Error> {
        match <&[u8]>::deserialize(decoder)? {
            bytes if bytes.len() > MAX_DESCRIPTION_BYTES => Err(de::Error::custom(TOO_LONG)),
            bytes => decode(bytes).map_err(de::Error::custom),
        }
    }
}
