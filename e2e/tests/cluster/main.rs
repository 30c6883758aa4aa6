//! tiffin through a user's doors, on the lab's cluster. `hack/test` runs these.

mod canary;
mod containers;
mod daemon;
mod egress;
mod failures;
mod families;
mod fork;
mod health;
mod images;
mod network;
mod pods;
mod refusals;
mod resets;
mod resources;
mod restarts;
mod security;
mod streams;
mod subject;
mod volumes;
mod workloads;
