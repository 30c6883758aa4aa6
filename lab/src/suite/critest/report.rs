//! critest's results, and what the project promises of them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};
use std::mem::discriminant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// With less, the lab is at fault, and the comparison says little.
const LEAST_PERCENT_FOR_RUNC: usize = 90;
const EXCEPTIONS_HEADING: &str = "### Excepted cases";

/// The cases by their full names.
pub struct Report(BTreeMap<String, Case>);

struct Case {
    /// The last part of its name.
    title: String,
    outcome: Outcome,
}

#[derive(Debug, PartialEq)]
enum Outcome {
    Passed,
    Skipped,
    Failed(String),
}

impl Report {
    /// Reads Ginkgo's JSON.
    pub fn parse(json: &str) -> Result<Self> {
        let suite = &serde_json::from_str::<Value>(json).context("critest's report is not JSON")?[0];
        let reasons = &suite["SpecialSuiteFailureReasons"];
        ensure!(reasons[0].is_null(), "critest did not finish: {reasons}");
        let specs = suite["SpecReports"].as_array().context("critest's report has no cases")?;
        let cases = specs.iter().filter(|spec| spec["LeafNodeType"] == "It").map(Case::parse);
        // critest's benchmarks are in the report, though they are no part of the validation.
        Ok(Self(cases.filter(|(name, _)| !name.contains("benchmark")).collect()))
    }

    /// A regular expression for the cases that failed and are not excepted, if there are any.
    pub fn focus_on_failures(&self, excepted: &[&str]) -> Option<String> {
        let failed = self.0.iter().filter(|(_, case)| case.has_failed() && !excepted.contains(&&*case.title));
        failed.map(|(name, _)| format!(r"\Q{name}\E$")).reduce(|all, one| format!("{all}|{one}"))
    }

    /// Takes over the passes of a second try, and gives their names.
    pub fn amend(&mut self, again: Self) -> Vec<String> {
        let passes = BTreeMap::from_iter(again.0.into_iter().filter(|(_, case)| case.outcome == Outcome::Passed));
        let names = passes.keys().cloned().collect();
        self.0.extend(passes);
        names
    }

    pub fn failed_titles(&self) -> Vec<&str> {
        self.failures().map(|(_, case)| &*case.title).collect()
    }

    fn outcome(&self, name: &str) -> &Outcome {
        self.0.get(name).map_or(&Outcome::Skipped, |case| &case.outcome)
    }

    fn passes(&self) -> impl Iterator<Item = (&String, &Case)> {
        self.0.iter().filter(|(_, case)| case.outcome == Outcome::Passed)
    }

    fn failures(&self) -> impl Iterator<Item = (&String, &Case)> {
        self.0.iter().filter(|(_, case)| case.has_failed())
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let (passed, failed) = (self.passes().count(), self.failures().count());
        write!(out, "{passed} passed, {failed} failed, {} skipped", self.0.len() - passed - failed)
    }
}

impl Case {
    fn parse(spec: &Value) -> (String, Self) {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let groups = spec["ContainerHierarchyTexts"].as_array().into_iter().flatten();
        let name = Vec::from_iter(groups.chain([&spec["LeafNodeText"]]).map(text)).join(" ");
        let outcome = match spec["State"].as_str() {
            Some("passed") => Outcome::Passed,
            Some("skipped") => Outcome::Skipped,
            _ => Outcome::Failed(text(&spec["Failure"]["Message"])),
        };
        (name, Self { title: text(&spec["LeafNodeText"]), outcome })
    }

    fn has_failed(&self) -> bool {
        matches!(self.outcome, Outcome::Failed(_))
    }
}

/// The titles in the first column of the page's table of excepted cases.
pub fn exceptions(page: &str) -> Vec<&str> {
    let section = page.lines().skip_while(|&line| line != EXCEPTIONS_HEADING).skip(1);
    let rows = section.take_while(|line| !line.starts_with('#'));
    rows.filter_map(|row| Some(row.strip_prefix("| `")?.split_once("` |")?.0)).collect()
}

/// Each way in which the results break the promise: tiffin passes what runc passes, but for exactly the exceptions.
pub fn faults(runc: &Report, tiffin: &Report, excepted: &[&str]) -> Vec<String> {
    let mut faults = Vec::new();
    let (passed, failed) = (runc.passes().count(), Vec::from_iter(runc.failures().map(|(name, _)| name)));
    if passed == 0 || passed * 100 < (passed + failed.len()) * LEAST_PERCENT_FOR_RUNC {
        faults.push(format!("runc passes under {LEAST_PERCENT_FOR_RUNC}% of its cases; it fails {failed:#?}"));
    }
    for (name, case) in runc.passes() {
        match (tiffin.outcome(name), excepted.contains(&&*case.title)) {
            (Outcome::Passed, true) => faults.push(format!("tiffin passes the excepted case {name:?}")),
            (Outcome::Skipped, false) => faults.push(format!("{name:?} is skipped for tiffin alone")),
            (Outcome::Failed(why), false) => faults.push(format!("tiffin fails {name:?}: {why}")),
            _ => {}
        }
    }
    let needless = excepted.iter().filter(|&&title| !runc.passes().any(|(_, case)| case.title == title));
    faults.extend(needless.map(|title| format!("{title:?} is excepted, but is no case that runc passes")));
    faults
}

/// Each case that ends otherwise through the proxy. Messages are not compared, since they hold ids.
pub fn proxy_faults(handler: &str, direct: &Report, proxied: &Report) -> Vec<String> {
    let names = BTreeSet::from_iter(direct.0.keys().chain(proxied.0.keys()));
    let fault = |name: &String| {
        let (without, with) = (direct.outcome(name), proxied.outcome(name));
        (discriminant(without) != discriminant(with))
            .then(|| format!("under {handler}, {name:?} is {without:?} without the proxy, but {with:?} with it"))
    };
    names.into_iter().filter_map(fault).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Cases named `0`, `1` and so on, which have passed, failed or been skipped as each letter says.
    fn report(states: &str) -> Report {
        let specs = states.chars().enumerate().map(|(number, letter)| {
            let state = ["passed", "failed", "skipped"].into_iter().find(|state| state.starts_with(letter));
            json!({
                "ContainerHierarchyTexts": ["[k8s.io] Pod"],
                "LeafNodeType": "It",
                "LeafNodeText": number.to_string(),
                "State": state,
                "Failure": {"Message": "no room"},
            })
        });
        Report::parse(&json!([{"SpecReports": Vec::from_iter(specs)}]).to_string()).unwrap()
    }

    fn judged(runc: &str, tiffin: &str, excepted: &[&str]) -> String {
        faults(&report(runc), &report(tiffin), excepted).join("\n")
    }

    #[test]
    fn runc_has_to_pass_nine_in_ten_of_the_cases_that_run() {
        assert_eq!(judged("pppppppppfss", "pppppppppfss", &[]), "");
        assert!(judged("ppppppppf", "ppppppppf", &[]).contains("under 90%"));
        assert!(judged("ss", "ss", &[]).contains("under 90%"));
    }

    #[test]
    fn tiffin_has_to_pass_what_runc_passes_but_for_exactly_the_exceptions() {
        assert_eq!(judged("ppp", "pfs", &["1", "2"]), "");
        assert_eq!(judged("pp", "pf", &[]), r#"tiffin fails "[k8s.io] Pod 1": no room"#);
        assert!(judged("pp", "ps", &[]).contains("skipped for tiffin"));
        assert!(judged("pp", "pp", &["1"]).contains("passes the excepted case"));
        assert!(judged("ps", "ps", &["1"]).contains("no case that runc passes"));
    }

    #[test]
    fn each_case_has_to_end_through_the_proxy_as_without_it() {
        let differing = |direct, proxied| proxy_faults("runc", &report(direct), &report(proxied)).len();
        assert_eq!(differing("pfs", "pfs"), 0);
        assert_eq!(differing("pfs", "fsp"), 3);
        assert_eq!((differing("pp", "p"), differing("p", "pf")), (1, 1));
    }

    #[test]
    fn a_second_try_is_of_the_unexpected_failures_and_adds_only_its_passes() {
        let mut first = report("pfff");
        assert_eq!(first.focus_on_failures(&["1"]).unwrap(), r"\Q[k8s.io] Pod 2\E$|\Q[k8s.io] Pod 3\E$");
        assert_eq!(first.amend(report("sspf")), ["[k8s.io] Pod 2"]);
        assert_eq!(first.to_string(), "2 passed, 2 failed, 0 skipped");
        assert_eq!(first.focus_on_failures(&["1", "3"]), None);
    }

    #[test]
    fn a_run_that_was_cut_short_is_no_result() {
        let json = json!([{"SpecialSuiteFailureReasons": ["Suite Timeout Elapsed"], "SpecReports": []}]);
        assert!(Report::parse(&json.to_string()).is_err_and(|error| error.to_string().contains("Timeout")));
    }

    #[test]
    fn exceptions_come_from_their_own_table() {
        let page =
            "| `a` | x |\n### Excepted cases\n| Case | Reason |\n|---|---|\n| `b c` | `y` |\n## Next\n| `d` | z |";
        assert_eq!(exceptions(page), ["b c"]);
    }
}
