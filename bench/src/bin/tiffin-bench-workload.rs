//! The guest's workload. It holds as many MiB as its argument says, and obeys lines of input:
//! a number rewrites so many of them with random bytes, and `tick` prints a line every 2 ms from then on.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Context, Result};

const PERIOD: Duration = Duration::from_millis(2);

fn main() -> Result<()> {
    let mib: usize = std::env::args().nth(1).context("give a size in MiB")?.parse()?;
    let mut memory = vec![0; mib << 20];
    println!("ready");
    for order in std::io::stdin().lines() {
        match order?.as_str() {
            "tick" => loop {
                println!();
                std::thread::sleep(PERIOD);
            },
            mib => {
                fastrand::fill(black_box(&mut memory[..mib.parse::<usize>()? << 20]));
                println!("dirty");
            }
        }
    }
    Ok(())
}
