//! tiffin through a user's doors, on the lab's cluster. `hack/test` runs these.

mod canary;
mod containers;
mod cri;
mod daemon;
mod egress;
mod failures;
mod families;
mod fork;
mod health;
mod images;
mod network;
mod pair;
mod pods;
mod reboot;
mod refusals;
mod resets;
mod resources;
mod restarts;
mod sandboxes;
mod security;
mod snapshots;
mod streams;
mod subject;
mod volumes;
mod workloads;
