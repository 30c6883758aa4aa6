//! The store as its users see it: through its API, and through the format that `docs/format.md` specifies.

#![expect(clippy::single_range_in_vec_init, reason = "lists of ranges often have one")]

mod archives;
mod budget;
mod damage;
mod fixture;
mod generations;
mod hostile;
mod kill;
mod sharing;
mod world;
