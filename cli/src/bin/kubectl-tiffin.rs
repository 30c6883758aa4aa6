use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tiffin_cli::Flags;
use tiffin_cli::commands::{Export, Reset, Restore, Target, tree};

/// Works with the Snapshots that `kubectl checkpoint` takes, and suspends Sandboxes.
#[derive(Parser)]
#[command(version, name = "kubectl-tiffin", bin_name = "kubectl tiffin")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Starts a new pod from a Snapshot, or from a file.
    Restore(Restore),
    /// Takes a running pod back to a Snapshot. It keeps its name and addresses.
    Reset(Reset),
    /// Writes a Snapshot to a file that `restore --from` opens in any cluster.
    Export(Export),
    /// Stores a Sandbox's memory and disks, and frees all that it has on its node.
    Suspend(Target),
    /// Has a suspended Sandbox go on with the same processes.
    Resume(Target),
    /// Shows which Snapshots and pods came from which.
    Tree,
}

fn main() -> ExitCode {
    let Arguments { command, flags } = Arguments::parse();
    tiffin_cli::run(flags, async |session| match command {
        Command::Restore(restore) => restore.run(session).await,
        Command::Reset(reset) => reset.run(session).await,
        Command::Export(export) => export.run(session).await,
        Command::Suspend(target) => target.suspend(session).await,
        Command::Resume(target) => target.resume(session).await,
        Command::Tree => tree(session).await,
    })
}
