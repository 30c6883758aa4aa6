//! A pod's containers by name: whether they can be forked, and what a clone does with each.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use sha2::{Digest, Sha256};
use tiffin_proto::inheritance::compare;
use tiffin_proto::node::Declared;
use tiffin_proto::shim::{Choice, Inheritance, Record};

use crate::error::Error;

/// For the variables and termination messages of all containers, since an inheritance is sent in one piece.
const MAX_BYTES: usize = 64 << 10;
const BYTES_PER_DIGEST: usize = 12;
/// Stands for those that did not fit. It reads well in an event.
const OTHER_VARIABLES: &str = "others that are too many to name";

/// ```text
/// Inherited ─┬─> Running ─┬─> Stopping ─┬─> Exited ──> Created (a restart)
/// Created ───┘            └─────────────┘
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Life {
    /// Stays so until it is released, so that the retry of a failed start is never a cold one.
    Inherited,
    Created,
    Running,
    Stopping,
    Exited,
}

/// What a new task stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    Create,
    /// The container is in the guest already.
    Adopt,
    /// An init container that had finished in the source.
    Succeed,
    /// It runs nothing, and is not in the guest.
    Wait,
}

pub struct Roster {
    declared: Option<Vec<Declared>>,
    is_clone: bool,
    members: BTreeMap<String, (Record, Life)>,
}

impl Roster {
    pub fn new(declared: Option<Vec<Declared>>, inherited: Option<Vec<Record>>) -> Self {
        let is_clone = inherited.is_some();
        let member = |record: Record| (record.observed.name.clone(), (record, Life::Inherited));
        Self { declared, is_clone, members: inherited.into_iter().flatten().map(member).collect() }
    }

    /// Describes a container that containerd asks for.
    pub fn record(&self, name: &str, image: &str, args: &[String], env: &[String]) -> Record {
        let command = format!("{:x}", digest(&args.join("\0")));
        let variables = env.iter().filter_map(|pair| Some((pair.split_once('=')?.0.to_owned(), digest(pair))));
        let variables = variables.filter(|(name, _)| name != "HOSTNAME");
        Record {
            declared: self.declared.iter().flatten().find(|declared| declared.name == name).cloned(),
            observed: Declared { name: name.into(), image: image.into(), command, runs_once: false },
            env: variables.collect(),
            finished: false,
            message: Vec::new(),
        }
    }

    pub fn plan(&self, wanted: &Record) -> Result<Plan> {
        let name = &wanted.observed.name;
        match self.members.get(name) {
            Some((record, Life::Inherited)) => {
                // Where both pods are in the API, the source has compared their specs.
                if record.declared.is_none() || wanted.declared.is_none() {
                    compare(&record.observed, &wanted.observed)?;
                }
                Ok(if record.finished { Plan::Succeed } else { Plan::Adopt })
            }
            None if self.is_clone && self.declared.is_none() => {
                bail!("the source has no container {name:?}")
            }
            None | Some((_, Life::Exited)) => Ok(Plan::Create),
            Some(_) => bail!(Error::Exists(format!("container {name:?}"))),
        }
    }

    /// The variables that an inherited container's processes have otherwise than `wanted` says.
    pub fn env_changes(&self, wanted: &Record) -> Vec<String> {
        let Some((record, _)) = self.members.get(&wanted.observed.name) else { return Vec::new() };
        let is_whole = !record.env.contains_key(OTHER_VARIABLES);
        let wanted = abridge(&wanted.env, |name| is_whole || record.env.contains_key(name));
        let names: BTreeSet<_> = record.env.keys().chain(wanted.keys()).collect();
        names.into_iter().filter(|&name| record.env.get(name) != wanted.get(name)).cloned().collect()
    }

    pub fn created(&mut self, record: Record) {
        self.members.insert(record.observed.name.clone(), (record, Life::Created));
    }

    pub fn started(&mut self, name: &str) {
        self.advance(name, &[Life::Inherited, Life::Created], Life::Running);
    }

    pub fn signalled(&mut self, name: &str) {
        self.advance(name, &[Life::Running], Life::Stopping);
    }

    pub fn exited(&mut self, name: &str, succeeded: bool) {
        if let Some(record) = self.advance(name, &[Life::Created, Life::Running, Life::Stopping], Life::Exited) {
            record.finished |= succeeded && record.declared.as_ref().is_some_and(|declared| declared.runs_once);
        }
    }

    /// Keeps a finished init container's termination message for clones.
    pub fn left_message(&mut self, name: &str, message: Vec<u8>) {
        if let Some((record, _)) = self.members.get_mut(name).filter(|(record, _)| record.finished) {
            record.message = message;
        }
    }

    pub fn message(&self, name: &str) -> &[u8] {
        self.members.get(name).map_or(&[], |(record, _)| &record.message)
    }

    pub fn is_inherited(&self, name: &str) -> bool {
        matches!(self.members.get(name), Some((_, Life::Inherited)))
    }

    pub fn is_running(&self, name: &str) -> bool {
        matches!(self.members.get(name), Some((_, Life::Running)))
    }

    /// Whether any container has processes that a stop would end.
    pub fn has_living(&self) -> bool {
        self.members.keys().any(|name| self.is_living(name))
    }

    fn is_living(&self, name: &str) -> bool {
        self.is_running(name) || self.is_inherited(name)
    }

    fn advance(&mut self, name: &str, from: &[Life], to: Life) -> Option<&mut Record> {
        let (record, life) = self.members.get_mut(name).filter(|(_, life)| from.contains(life))?;
        *life = to;
        Some(record)
    }

    /// What another pod would inherit now, or why it cannot.
    pub fn bequeath(&self, choice: &Choice) -> Result<Inheritance> {
        let declared: Vec<_> = match &self.declared {
            Some(declared) => declared.iter().map(|declared| &declared.name).collect(),
            None => self.members.keys().collect(),
        };
        let is_finished = |name: &&String| self.members.get(*name).is_some_and(|(record, _)| record.finished);
        let names: Vec<_> = match choice {
            Choice::Declared => declared,
            Choice::Running => declared.into_iter().filter(|name| is_finished(name) || self.is_running(name)).collect(),
            Choice::Living => declared.into_iter().filter(|name| is_finished(name) || self.is_living(name)).collect(),
            Choice::Named(named) => declared.into_iter().filter(is_finished).chain(named).collect(),
        };
        let containers = names.iter().map(|&name| match self.members.get(name) {
            Some((record, Life::Running)) => Ok(fit(record, MAX_BYTES / names.len())),
            Some((record, Life::Inherited)) if matches!(choice, Choice::Living) => {
                Ok(fit(record, MAX_BYTES / names.len()))
            }
            Some((record, Life::Exited)) if record.finished => Ok(fit(record, MAX_BYTES / names.len())),
            Some((_, Life::Stopping)) => bail!("its container {name:?} is stopping"),
            Some((_, Life::Exited)) => bail!("its container {name:?} is not running any more"),
            Some((_, Life::Inherited | Life::Created)) | None => {
                bail!("its container {name:?} is not running yet")
            }
        });
        let strays = self.members.keys().filter(|name| !names.contains(name)).cloned().collect();
        Ok(Inheritance { containers: containers.collect::<Result<_>>()?, strays, volumes: BTreeMap::new() })
    }

    /// Takes a snapshot's containers in the place of the present ones. One that is down is inherited at its next start.
    pub fn reset(&mut self, records: Vec<Record>) -> Result<()> {
        if let Some((name, _)) = self.members.iter().find(|(_, (_, life))| *life == Life::Stopping) {
            bail!("its container {name:?} is stopping");
        }
        let has_run =
            |name: &String| self.members.get(name).is_some_and(|(it, life)| it.finished && *life == Life::Exited);
        if let Some(init) = self.declared.iter().flatten().find(|it| it.runs_once && !has_run(&it.name)) {
            bail!("its init container {:?} has not finished", init.name);
        }
        let member = |record: Record| {
            let name = record.observed.name.clone();
            let down = if record.finished { Life::Exited } else { Life::Inherited };
            let life = if self.is_running(&name) { Life::Running } else { down };
            (name, (record, life))
        };
        self.members = records.into_iter().map(member).collect();
        Ok(())
    }
}

fn fit(record: &Record, bytes: usize) -> Record {
    // The kubelet reads a message's end.
    let message = record.message[record.message.len().saturating_sub(bytes)..].to_vec();
    let mut used = message.len();
    let fits = |name: &str| {
        used += name.len() + BYTES_PER_DIGEST;
        used <= bytes
    };
    Record { env: abridge(&record.env, fits), message, ..record.clone() }
}

/// Sums the variables that are not kept into one entry.
fn abridge(env: &BTreeMap<String, u64>, mut keep: impl FnMut(&str) -> bool) -> BTreeMap<String, u64> {
    let mut abridged = BTreeMap::<_, u64>::new();
    for (name, digest) in env {
        let sum = abridged.entry(if keep(name) { name } else { OTHER_VARIABLES }.to_owned()).or_default();
        *sum = sum.wrapping_add(*digest);
    }
    abridged
}

fn digest(text: &str) -> u64 {
    Sha256::digest(text)[..8].iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn declared(name: &str) -> Declared {
        Declared { name: name.into(), image: "python".into(), command: "1f".into(), runs_once: name == "init" }
    }

    fn spec() -> Vec<Declared> {
        vec![declared("init"), declared("main")]
    }

    fn record(roster: &Roster, name: &str) -> Record {
        roster.record(name, "python", &["serve".into()], &["A=1".into(), "B=2".into(), "HOSTNAME=source".into()])
    }

    fn run(roster: &mut Roster, name: &str) -> Plan {
        let record = record(roster, name);
        let plan = roster.plan(&record).unwrap();
        if plan == Plan::Create {
            roster.created(record);
        }
        roster.started(name);
        if name == "init" {
            roster.exited(name, true);
        }
        plan
    }

    fn source() -> Roster {
        let mut roster = Roster::new(Some(spec()), None);
        assert_eq!(["init", "main"].map(|name| run(&mut roster, name)), [Plan::Create; 2]);
        roster
    }

    fn clone_of(source: &Roster, spec: Option<Vec<Declared>>) -> Roster {
        let inheritance = source.bequeath(&Choice::Declared).unwrap();
        Roster::new(spec, Some(inheritance.containers))
    }

    fn refusal(roster: &Roster, wanted: &[Declared]) -> String {
        let check = |inheritance| tiffin_proto::inheritance::check(&inheritance, Some(wanted), &[]);
        roster.bequeath(&Choice::Declared).and_then(check).unwrap_err().to_string()
    }

    #[test]
    fn every_generation_inherits_and_a_restart_is_ordinary() {
        let mut pod = source();
        for _ in 0..3 {
            pod = clone_of(&pod, Some(spec()));
            assert!(refusal(&pod, &spec()).contains("not running yet"));
            assert_eq!(["init", "main"].map(|name| run(&mut pod, name)), [Plan::Succeed, Plan::Adopt]);
        }
        pod.exited("main", false);
        assert_eq!(run(&mut pod, "main"), Plan::Create);
    }

    #[test]
    fn a_failed_start_does_not_lose_the_inheritance() {
        let mut clone = clone_of(&source(), Some(spec()));
        clone.exited("main", false);
        assert_eq!(run(&mut clone, "main"), Plan::Adopt);
    }

    #[test]
    fn a_mismatch_is_refused_by_name() {
        let with_main = |main| refusal(&source(), &[declared("init"), main]);
        assert!(with_main(Declared { image: "ruby".into(), ..declared("main") }).contains("image \"ruby\""));
        assert!(with_main(Declared { command: "2e".into(), ..declared("main") }).contains("another command"));
        assert!(with_main(Declared { runs_once: true, ..declared("main") }).contains("init container"));
        assert!(with_main(declared("other")).contains("no container \"other\""));
        assert!(refusal(&source(), &[declared("main")]).contains("lacks the source's container \"init\""));
    }

    #[test]
    fn only_running_containers_are_forked() {
        let mut source = source();
        source.signalled("main");
        assert!(refusal(&source, &spec()).contains("\"main\" is stopping"));
        source.exited("main", true);
        assert!(refusal(&source, &spec()).contains("\"main\" is not running any more"));
    }

    #[test]
    fn a_checkpoint_may_leave_containers_out() {
        let mut source = source();
        source.exited("main", false);
        assert_eq!(source.bequeath(&Choice::Running).unwrap().strays, ["main"]);
        assert!(source.bequeath(&Choice::Named(vec!["main".into()])).is_err());
    }

    #[test]
    fn a_suspension_keeps_what_is_still_held_and_leaves_out_what_is_down() {
        let mut pod = source();
        let whole = pod.bequeath(&Choice::Declared).unwrap();
        assert_eq!(clone_of(&pod, Some(spec())).bequeath(&Choice::Living).unwrap(), whole);
        pod.signalled("main");
        assert_eq!(pod.bequeath(&Choice::Living).unwrap().strays, ["main"]);
        assert!(!pod.has_living());
    }

    #[test]
    fn a_reset_keeps_what_runs_and_brings_back_what_is_down() {
        let mut pod = source();
        let earlier = pod.bequeath(&Choice::Declared).unwrap();
        assert!(clone_of(&pod, Some(spec())).reset(earlier.containers.clone()).is_err());
        run(&mut pod, "debugger");
        pod.reset(earlier.containers.clone()).unwrap();
        assert_eq!(pod.bequeath(&Choice::Declared).unwrap(), earlier);

        pod.signalled("main");
        assert!(pod.reset(earlier.containers.clone()).is_err());
        pod.exited("main", false);
        pod.reset(earlier.containers).unwrap();
        assert_eq!(run(&mut pod, "main"), Plan::Adopt);
    }

    #[test]
    fn an_ephemeral_container_is_not_inherited() {
        let mut source = source();
        run(&mut source, "debugger");
        let inheritance = source.bequeath(&Choice::Declared).unwrap();
        assert_eq!((inheritance.containers.len(), inheritance.strays), (2, vec!["debugger".into()]));
    }

    #[test]
    fn a_clone_outside_the_api_is_compared_container_by_container() {
        let clone = clone_of(&source(), None);
        assert_eq!(clone.plan(&record(&clone, "main")).unwrap(), Plan::Adopt);
        let refusal = |record| clone.plan(&record).unwrap_err().to_string();
        assert!(refusal(clone.record("main", "python", &["other".into()], &[])).contains("another command"));
        assert!(refusal(record(&clone, "other")).contains("no container \"other\""));
    }

    #[test]
    fn changed_variables_are_named() {
        let clone = clone_of(&source(), Some(spec()));
        let env = ["A=1", "B=3", "C=", "HOSTNAME=clone"].map(String::from);
        assert_eq!(clone.env_changes(&clone.record("main", "python", &[], &env)), ["B", "C"]);
    }

    #[test]
    fn any_number_of_variables_is_inherited_and_compared() {
        let mut env: Vec<_> = (0..20_000).map(|n| format!("SERVICE_{n:05}_PORT_80_TCP_ADDR=1")).collect();
        let mut pod = Roster::new(None, None);
        pod.created(pod.record("main", "python", &[], &env));
        for _ in 0..2 {
            pod.started("main");
            pod = clone_of(&pod, None);
        }
        assert!(serde_json::to_vec(&pod.members["main"].0).unwrap().len() < 2 * MAX_BYTES);
        let changes = |env: &[String]| pod.env_changes(&pod.record("main", "python", &[], env));
        assert_eq!(changes(&env), [""; 0]);
        [0, 19_999].into_iter().for_each(|index| env[index].push('0'));
        assert_eq!(changes(&env), ["SERVICE_00000_PORT_80_TCP_ADDR", OTHER_VARIABLES]);
    }
}
