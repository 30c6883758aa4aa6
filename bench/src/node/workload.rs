//! The host's side of `tiffin-bench-workload`.

use anyhow::{Context, Result, bail};
use tiffin_proto::guest::Output;
use tiffin_vm::agent::Process;

use super::WORKLOAD;
use super::monitor::{Monitor, Role, Vm};

/// A VM whose container runs the workload.
pub struct Source<V> {
    pub vm: V,
    pub main: Process,
}

impl<V: Vm> Source<V> {
    /// Returns with `mib` dirty, and all prepared for `clones` clones.
    pub async fn start(monitor: &impl Monitor<Vm = V>, mib: usize, clones: usize) -> Result<Self> {
        let program = std::fs::read(std::env::current_exe()?.with_file_name(WORKLOAD))
            .with_context(|| format!("cannot read {WORKLOAD}"))?;
        let length = program.len();
        let script = format!("head -c {length} >/work; chmod +x /work; sync; exec /work {mib}");
        monitor.prepare_starts(1).await?;
        let (vm, main) = monitor.start(&["sh", "-ec", &script], Role::Source).await?;
        let mut source = Self { vm, main };
        source.main.handle().write_stdin(&program).await?;
        source.expect("ready").await?;
        monitor.prepare_forks(&mut source.vm, clones).await?;
        source.reconnect().await?;
        source.dirty(mib).await?;
        Ok(source)
    }

    pub async fn dirty(&mut self, mib: usize) -> Result<()> {
        self.main.handle().write_stdin(format!("{mib}\n").as_bytes()).await?;
        self.expect("dirty").await
    }

    pub async fn tick(&mut self) -> Result<()> {
        self.main.handle().write_stdin(b"tick\n").await?;
        self.expect("").await
    }

    /// Follows each snapshot. Says whether the connection had to be made again.
    pub async fn reconnect(&mut self) -> Result<bool> {
        Ok(self.vm.reconnect().await?.map(|main| self.main = main).is_some())
    }

    async fn expect(&mut self, line: &str) -> Result<()> {
        match self.main.next().await? {
            Output::Stdout(text) if text.trim_ascii() == line.as_bytes() => Ok(()),
            Output::Stdout(text) | Output::Stderr(text) => {
                bail!("the workload said {:?}, not {line:?}", String::from_utf8_lossy(&text))
            }
            Output::Exit(exit) => bail!("the workload has ended: {exit:?}"),
        }
    }
}
