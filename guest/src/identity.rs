//! What must differ between two guests that were thawed from one state.

mod netlink;
mod network;
mod sockets;

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::unistd::sethostname;
use tiffin_proto::guest::Identity;

use self::network::Interface;

/// Every container sees this directory, read-only. Its file `generation` counts the thaws.
pub const NOTICES: &str = "/run/tiffin";

const SEED_BYTES: usize = 32;

/// The kernel's `rand_pool_info`.
#[repr(C)]
struct Seed {
    bits: i32,
    length: i32,
    bytes: [u8; SEED_BYTES],
}

nix::ioctl_write_ptr_bad!(add_entropy, nix::request_code_write!(b'R', 3, 8), Seed);
nix::ioctl_none!(reseed, b'R', 7);

pub struct Machine {
    random: File,
    interface: Interface,
    generation: u64,
    generation_file: File,
}

impl Machine {
    pub fn prepare() -> Result<Self> {
        fs::create_dir_all(NOTICES)?;
        let generation_file = File::create(Path::new(NOTICES).join("generation"))?;
        generation_file.write_all_at(b"0\n", 0)?;
        let interface = Interface::prepare().context("cannot prepare the network")?;
        Ok(Self { random: File::open("/dev/urandom")?, interface, generation: 0, generation_file })
    }

    pub fn assume(&mut self, identity: Identity, entropy: &[u8]) -> Result<()> {
        self.reseed(entropy).context("cannot reseed the kernel's random generator")?;
        sethostname(&identity.hostname).with_context(|| format!("cannot take the hostname {:?}", identity.hostname))?;
        self.interface.replace(identity.network).context("cannot configure the guest's network")?;
        self.generation += 1;
        // In place, for those who keep it open or mapped. It never gets shorter.
        Ok(self.generation_file.write_all_at(format!("{}\n", self.generation).as_bytes(), 0)?)
    }

    fn reseed(&self, entropy: &[u8]) -> Result<()> {
        let (seeds, _) = entropy.as_chunks();
        ensure!(!seeds.is_empty(), "the host sent under {SEED_BYTES} bytes of entropy");
        for &bytes in seeds {
            let seed = Seed { bits: 8 * SEED_BYTES as i32, length: SEED_BYTES as i32, bytes };
            // SAFETY: `seed` has the layout that the call reads, and holds the `length` bytes that it names.
            unsafe { add_entropy(self.random.as_raw_fd(), &seed) }?;
        }
        // SAFETY: the call takes no argument.
        unsafe { reseed(self.random.as_raw_fd()) }?;
        Ok(())
    }
}

pub fn set_sysctl(name: &str, value: &str) -> Result<()> {
    let path = format!("/proc/sys/{}", name.replace('.', "/"));
    fs::write(path, value).with_context(|| format!("cannot set the sysctl {name} to {value:?} in the guest"))
}
