//! Random bytes from the host.

use anyhow::Result;
use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::{Cause, Description, Device, Ring};

const BYTES_PER_REQUEST: usize = 256;

pub struct Entropy;

impl Device for Entropy {
    fn describe(&self) -> Description {
        Description { kind: VIRTIO_ID_RNG, features: &[], queues: 1, busy: false }
    }

    fn process(&mut self, rings: &mut [Ring], _: Cause) -> Result<()> {
        rings[0].serve(|chain| {
            let mut bytes = [0; BYTES_PER_REQUEST];
            let drawn = getrandom(&mut bytes[..], GetRandomFlags::empty())?;
            Ok(chain.writable.put(&bytes[..drawn]))
        })
    }
}
