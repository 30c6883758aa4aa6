//! The guest's workload. It holds as many MiB as its argument says, and obeys lines of input:
//! `dirty` rewrites all of them, and `tick` prints a line every 2 ms from then on.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Context, Result, bail};

const PERIOD: Duration = Duration::from_millis(2);

fn main() -> Result<()> {
    let mib: usize = std::env::args().nth(1).context("give a size in MiB")?.parse()?;
    let mut memory = vec![0; mib << 20];
    println!("ready");
    for (byte, order) in (1..=u8::MAX).cycle().zip(std::io::stdin().lines()) {
        match order?.as_str() {
            "dirty" => {
                black_box(&mut memory).fill(byte);
                println!("dirty");
            }
            "tick" => loop {
                println!();
                std::thread::sleep(PERIOD);
            },
            order => bail!("{order:?} is no order"),
        }
    }
    Ok(())
}
