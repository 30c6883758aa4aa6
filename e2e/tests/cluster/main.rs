//! tiffin through a user's doors, on the lab's cluster. `hack/test` runs these.

mod canary;
mod daemon;
mod egress;
mod failures;
mod families;
mod fork;
mod images;
mod network;
mod pods;
mod refusals;
mod resources;
mod subject;
mod volumes;
mod workloads;
