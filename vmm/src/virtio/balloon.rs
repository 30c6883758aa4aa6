//! Free-page reporting: memory that the guest has freed goes back to the host. The balloon itself stays empty.

use anyhow::Result;
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use super::{Cause, Description, Device, Ring};

const FREE_PAGE_REPORTING: u32 = 5;
/// After the queues that inflate and deflate.
const REPORTS: usize = 2;

pub struct Balloon;

impl Device for Balloon {
    fn describe(&self) -> Description {
        Description { kind: VIRTIO_ID_BALLOON, features: &[FREE_PAGE_REPORTING], queues: 3, busy: false }
    }

    fn process(&mut self, rings: &mut [Ring], _: Cause) -> Result<()> {
        rings[REPORTS].serve(|chain| chain.writable.slices().try_for_each(crate::memory::release).map(|()| 0))
    }
}
