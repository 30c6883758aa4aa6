//! The serial console, and its log.

use std::fs::File;
use std::io::{self, Seek, Write};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};

use crate::bus::Interrupt;

/// A log that has grown to this size starts again.
const MAX_LOG_BYTES: usize = 256 << 10;

pub type Console = Serial<Interrupt, NoEvents, Log>;

pub fn open(state: &ConsoleState, interrupt: Interrupt, file: File) -> Result<Console> {
    // An earlier VM of the pod may have begun it.
    let written = file.metadata()?.len() as usize;
    Ok(Serial::from_state(&state.0, interrupt, NoEvents, Log { file, written })?)
}

#[derive(Default, Serialize, Deserialize)]
pub struct ConsoleState(#[serde(with = "Registers")] pub SerialState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

impl Trigger for Interrupt {
    type E = kvm_ioctls::Error;

    fn trigger(&self) -> Result<(), Self::E> {
        self.raise()
    }
}

pub struct Log {
    file: File,
    written: usize,
}

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.written >= MAX_LOG_BYTES {
            self.file.set_len(0)?;
            self.file.rewind()?;
            self.written = 0;
        }
        self.file.write(bytes).inspect(|count| self.written += count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_cannot_grow_its_log_without_bound() {
        let mut log = Log { file: tempfile::tempfile().unwrap(), written: 0 };
        (0..1000).for_each(|_| log.write_all(&[b'x'; 1024]).unwrap());
        assert_eq!(log.file.metadata().unwrap().len(), (1000 % 256) << 10);
    }
}
