//! The real server, in its jail, with this machine's kernel or a test in the place of the guest.

mod clones;
mod hostile;
mod ordinary;
mod shares;
mod world;
