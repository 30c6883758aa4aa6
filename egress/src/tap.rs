//! The tap device. It lasts for as long as a descriptor to it is open.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use tiffin_proto::Fd;

pub const NAME: &str = "tiffin0";
const VIRTIO_HEADER_BYTES: libc::c_int = 12;

nix::ioctl_write_ptr_bad!(set_interface, libc::TUNSETIFF, libc::ifreq);
nix::ioctl_write_ptr_bad!(set_header_size, libc::TUNSETVNETHDRSZ, libc::c_int);
nix::ioctl_write_int_bad!(set_offloads, libc::TUNSETOFFLOAD);

/// Makes it in the calling thread's network namespace. Sets every option here,
/// because the jailed monitor may only read and write.
pub fn create() -> Result<Fd> {
    let tap = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun");
    let tap = tap.context("cannot open /dev/net/tun")?;
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR | libc::IFF_TUN_EXCL;
    let mut request = libc::ifreq {
        ifr_name: std::array::from_fn(|index| NAME.as_bytes().get(index).map_or(0, |&byte| byte as libc::c_char)),
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: flags as libc::c_short },
    };
    let offloads = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6;
    // SAFETY: the descriptor is open, each argument has the type that its request expects, and `request`,
    // which the kernel writes back, is writable.
    unsafe {
        set_interface(tap.as_raw_fd(), &raw mut request).context("cannot create the device")?;
        set_header_size(tap.as_raw_fd(), &VIRTIO_HEADER_BYTES).context("cannot set the header size")?;
        set_offloads(tap.as_raw_fd(), offloads as libc::c_int).context("cannot set offloads")?;
    }
    Ok(Fd::new(tap))
}
