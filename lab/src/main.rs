//! The lab: real Kubernetes and real KVM on any x86-64 Linux machine. The scripts in `hack/` call this.

mod build;
mod cache;
mod cluster;
mod host;
mod overlay;
mod process;
mod product;
mod remote;
mod suite;

use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::cluster::{Lab, Shape, keeper, supervisor};
use crate::process::{Run, exit_code};

/// A Kubernetes cluster with this checkout's tiffin in it
#[derive(Parser)]
#[command(bin_name = "hack/lab")]
enum Verb {
    /// Build tiffin and start the lab, or update the running one
    Up(Shape),
    /// Stop the lab
    Down,
    /// Update the running lab with the programs that are already built
    Install,
    /// Run a command in the lab's network, with kubectl set up
    Run {
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Run a command as root on a node
    Node {
        #[arg(default_value_t = 1, value_name = "N")]
        number: u8,
        #[arg(required = true, last = true)]
        command: Vec<String>,
    },
    /// Reset a node as a power cut would, and wait until it is back
    Reboot {
        #[arg(default_value_t = 1, value_name = "N")]
        number: u8,
    },
    /// Copy programs into /usr/local/bin on every node
    Push {
        #[arg(required = true)]
        files: Vec<PathBuf>,
    },
    /// Import an OCI or Docker image archive into every node
    Load { file: PathBuf },
    /// Print the path of a lab image's OCI archive, after building it if need be
    Image { name: String },
    /// Run the lints and the tests
    #[command(hide = true, override_usage = "hack/test [--all] [FILTER]")]
    Test(suite::Selection),
    /// Like `up` and `run`, but a lab that it starts ends with the command
    #[command(hide = true)]
    With {
        #[arg(required = true, last = true)]
        command: Vec<OsString>,
    },
    #[command(hide = true)]
    Supervise { nodes: u8, memory_gib: u32 },
    /// Runs the operator beside the control plane
    #[command(hide = true)]
    Keep { program: PathBuf },
    /// The nodes' end of `node`
    #[command(hide = true)]
    Serve { token_file: PathBuf },
    /// A CNI plugin on the nodes
    #[command(hide = true)]
    Overlay,
}

fn main() -> ExitCode {
    run(Verb::parse()).map(ExitCode::from).unwrap_or_else(|error| {
        // As in `hack/lab node -- dmesg | head`.
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            eprintln!("lab: {error:#}");
        }
        ExitCode::FAILURE
    })
}

fn run(verb: Verb) -> Result<u8> {
    match verb {
        Verb::Up(shape) => {
            product::prepare()?;
            product::deploy(&shape)?.1.keep()?;
            eprintln!("lab: ready; try hack/lab run -- kubectl get nodes");
        }
        Verb::Down => Lab::find()?.map_or(Ok(()), |lab| lab.stop())?,
        Verb::Install => product::install(&Lab::running()?)?,
        Verb::Run { command } => {
            let lab = Lab::running()?;
            let exec = || Err(lab.command(&command[0])?.args(&command[1..]).exec().into());
            return lab.inside(exec).with_context(|| format!("cannot run {:?}", command[0]));
        }
        Verb::Node { number, command } => {
            let lab = Lab::running()?;
            let argv: Vec<_> = command.iter().map(String::as_str).collect();
            return lab.attach(lab.node(number)?, &argv, io::stdin());
        }
        Verb::Reboot { number } => {
            let lab = Lab::running()?;
            let node = lab.node(number)?;
            lab.reboot(node)?;
            product::await_sockets(&lab, node)?;
        }
        Verb::Push { files } => {
            let lab = Lab::running()?;
            for file in files {
                lab.push(&file, &file.file_name().unwrap_or_default().to_string_lossy())?;
            }
        }
        Verb::Load { file } => Lab::running()?.load(&file)?,
        Verb::Image { name } => println!("{}", build::workbench::archive(&name)?.display()),
        Verb::Test(selection) => suite::run(&selection)?,
        Verb::With { command } => {
            product::prepare()?;
            let (lab, _lease) = product::deploy(&Shape::default())?;
            return lab.inside(|| Ok(exit_code(lab.command(&command[0])?.args(&command[1..]).tethered().status()?)));
        }
        Verb::Supervise { nodes, memory_gib } => supervisor::supervise(nodes, memory_gib)?,
        Verb::Keep { program } => keeper::keep(&program)?,
        Verb::Serve { token_file } => {
            let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, remote::PORT))?;
            remote::serve(&listener, &cache::read_text(token_file)?)?;
        }
        Verb::Overlay => overlay::plugin()?,
    }
    Ok(0)
}
