use std::process::ExitCode;

use clap::Parser;
use tiffin_cli::Flags;
use tiffin_cli::commands::Checkpoint;

/// Saves a running pod's memory and disks as a Snapshot. The pod runs on.
#[derive(Parser)]
#[command(version, name = "kubectl-checkpoint", bin_name = "kubectl checkpoint")]
struct Arguments {
    #[command(flatten)]
    checkpoint: Checkpoint,
    #[command(flatten)]
    flags: Flags,
}

fn main() -> ExitCode {
    let Arguments { checkpoint, flags } = Arguments::parse();
    tiffin_cli::run(flags, async |session| checkpoint.run(session).await)
}
