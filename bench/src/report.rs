//! From samples to a table and to JSON.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::job::Sample;

/// One case, as both sides ran it.
pub struct Measured {
    pub unit: &'static str,
    pub tiffin: Vec<Sample>,
    pub peer: Vec<Sample>,
    pub peer_name: &'static str,
}

/// `tiffin` and `peer` are medians, and a ratio above 1 is better for tiffin.
#[derive(Debug, Serialize)]
pub struct Outcome {
    pub name: &'static str,
    pub case: String,
    pub unit: &'static str,
    pub tiffin: f64,
    pub peer: f64,
    pub peer_name: &'static str,
    pub ratio: f64,
    pub target: f64,
    pub met: bool,
    tiffin_details: Details,
    peer_details: Details,
}

#[derive(Debug, Serialize)]
struct Details {
    p95: f64,
    runs: usize,
    /// The median of each.
    notes: BTreeMap<String, f64>,
}

impl Measured {
    /// From times that were taken with tiffin and with the peer in turn.
    pub fn in_turn(peer_name: &'static str, samples: &[Sample]) -> Self {
        let [tiffin, peer] = deal(samples);
        Self { unit: "ms", tiffin, peer, peer_name }
    }

    /// For a trial that gives two samples in each run.
    pub fn split(self) -> [Self; 2] {
        let ([tiffin_first, tiffin_second], [peer_first, peer_second]) = (deal(&self.tiffin), deal(&self.peer));
        [
            Self { tiffin: tiffin_first, peer: peer_first, ..self },
            Self { tiffin: tiffin_second, peer: peer_second, ..self },
        ]
    }

    pub fn medians(&self) -> [f64; 2] {
        [&self.tiffin, &self.peer].map(|samples| median(values(samples)))
    }

    pub fn judge(self, name: &'static str, case: &str, target: f64) -> Result<Outcome> {
        ensure!(!self.tiffin.is_empty() && !self.peer.is_empty(), "nothing was measured");
        let [tiffin, peer] = self.medians();
        Ok(Outcome {
            name,
            case: case.into(),
            unit: self.unit,
            tiffin,
            peer,
            peer_name: self.peer_name,
            ratio: peer / tiffin,
            target,
            met: peer / tiffin >= target,
            tiffin_details: Details::of(&self.tiffin),
            peer_details: Details::of(&self.peer),
        })
    }
}

impl Details {
    fn of(samples: &[Sample]) -> Self {
        let mut notes = BTreeMap::<_, Vec<_>>::new();
        for (name, &value) in samples.iter().flat_map(|sample| &sample.notes) {
            notes.entry(name.clone()).or_default().push(value);
        }
        let notes = notes.into_iter().map(|(name, values)| (name, median(values))).collect();
        Self { p95: p95(values(samples)), runs: samples.len(), notes }
    }
}

/// The samples at even places, and those at odd ones.
fn deal(samples: &[Sample]) -> [Vec<Sample>; 2] {
    [0, 1].map(|first| samples.iter().skip(first).step_by(2).cloned().collect())
}

fn values(samples: &[Sample]) -> Vec<f64> {
    samples.iter().map(|sample| sample.value).collect()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// By nearest rank, so with under twenty values it is the largest.
fn p95(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() * 95).div_ceil(100) - 1]
}

/// Three significant digits, or all that stand before the point.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].into_iter().filter(|&bound| value.abs() < bound).count();
    format!("{value:.decimals$}")
}

pub fn heading() -> String {
    line(["row", "case", "unit", "tiffin", "p95", "peer", "p95", "runs", "ratio", "target", "", "against"])
}

fn line(cells: [&str; 12]) -> String {
    let [name, case, unit, own, own_p95, peer, peer_p95, runs, ratio, target, verdict, against] = cells;
    format!(
        "{name:<11} {case:<15} {unit:<4} {own:>7} {own_p95:>7} {peer:>7} {peer_p95:>7} {runs:>4} \
         {ratio:>6} {target:>6} {verdict:<6} {against}"
    )
}

impl Display for Outcome {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        out.write_str(&line([
            self.name,
            &self.case,
            self.unit,
            &figure(self.tiffin),
            &figure(self.tiffin_details.p95),
            &figure(self.peer),
            &figure(self.peer_details.p95),
            &self.tiffin_details.runs.to_string(),
            &format!("{}x", figure(self.ratio)),
            &format!("{}x", self.target),
            if self.met { "met" } else { "MISSED" },
            self.peer_name,
        ]))?;
        for (side, Details { notes, .. }) in [("tiffin", &self.tiffin_details), (self.peer_name, &self.peer_details)] {
            let notes = notes.iter().map(|(name, &value)| format!("{name} {}", figure(value)));
            let notes = Vec::from_iter(notes).join(", ");
            if !notes.is_empty() {
                write!(out, "\n    {side}: {notes}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judged(tiffin: &[f64], peer: &[f64], target: f64) -> Result<Outcome> {
        let [tiffin, peer] = [tiffin, peer].map(|side| side.iter().map(|&v| Sample::new(v)).collect());
        Measured { unit: "ms", tiffin, peer, peer_name: "runc" }.judge("pause", "8 MiB", target)
    }

    #[test]
    fn the_ratio_is_of_the_medians() {
        let outcome = judged(&[900.0, 10.0, 20.0], &[90.0, 30.0], 3.0).unwrap();
        assert_eq!((outcome.tiffin, outcome.peer, outcome.ratio), (20.0, 60.0, 3.0));
        assert!(outcome.met);
    }

    #[test]
    fn a_near_miss_is_printed_as_missed() {
        assert!(judged(&[100.0], &[199.99], 2.0).unwrap().to_string().contains("MISSED"));
    }

    #[test]
    fn a_split_keeps_each_sample_with_its_side_and_its_case() {
        let [tiffin, peer] = [[1.0, 10.0, 3.0, 30.0], [5.0, 50.0, 7.0, 70.0]].map(|side| side.map(Sample::new).into());
        let halves = Measured { unit: "ms", tiffin, peer, peer_name: "runc" }.split();
        assert_eq!(halves.map(|half| half.medians()), [[2.0, 6.0], [20.0, 60.0]]);
    }

    #[test]
    fn no_samples_are_no_result() {
        assert!(judged(&[], &[1.0], 1.0).is_err());
    }

    #[test]
    fn p95_leaves_out_one_value_in_twenty() {
        let up_to = |last| (1..=last).rev().map(f64::from).collect();
        assert_eq!([1, 19, 20, 100].map(|count| p95(up_to(count))), [1.0, 19.0, 19.0, 95.0]);
    }
}
