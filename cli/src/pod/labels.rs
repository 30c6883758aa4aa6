//! Which of its source's labels a new pod has.
//!
//! No controller may adopt it, and no Service send it the source's traffic. But it must not slip out of a
//! NetworkPolicy that held its source.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::apps::v1::{DaemonSet, ReplicaSet};
use k8s_openapi::api::core::v1::{ReplicationController, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};

use crate::session::{Kind, Session};

pub type Labels = BTreeMap<String, String>;

/// The beginnings of the labels by which controllers know their own pods.
const CONTROLLERS: [&str; 11] = [
    "agents.x-k8s.io/adoptable",
    "agents.x-k8s.io/sandbox-name-hash",
    "agents.x-k8s.io/warm-pool-sandbox",
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/",
    "controller-revision-hash",
    "controller-uid",
    "job-name",
    "pod-template-generation",
    "pod-template-hash",
    "statefulset.kubernetes.io/",
];

/// An object that selects pods.
struct Selecting {
    name: String,
    selector: Selector,
}

pub async fn inherited(session: &Session, source: &Labels) -> Result<Labels> {
    if source.is_empty() {
        return Ok(Labels::new());
    }
    let exactly = |labels: Option<Labels>| {
        Some(LabelSelector { match_labels: Some(labels.filter(|it| !it.is_empty())?), match_expressions: None })
    };
    let (services, controllers, sets, daemons, policies) = tokio::try_join!(
        list(session, |it: Service| exactly(it.spec?.selector)),
        list(session, |it: ReplicationController| exactly(it.spec?.selector)),
        list(session, |it: ReplicaSet| Some(it.spec?.selector)),
        list(session, |it: DaemonSet| Some(it.spec?.selector)),
        list(session, |it: NetworkPolicy| it.spec?.pod_selector),
    )?;
    choose(source, [services, controllers, sets, daemons].into_iter().flatten(), &policies)
}

/// For `--labels`.
pub fn parse(text: &str) -> Result<Labels, &'static str> {
    let pairs = text.split(',').filter(|pair| !pair.trim().is_empty());
    let pair = |pair: &str| pair.split_once('=').map(|(key, value)| (key.trim().into(), value.trim().into()));
    pairs.map(pair).collect::<Option<_>>().ok_or("must be KEY=VALUE pairs, with commas between them")
}

async fn list<K: Kind>(session: &Session, selector: impl Fn(K) -> Option<LabelSelector>) -> Result<Vec<Selecting>> {
    let objects = session.api::<K>().list(&Default::default()).await;
    let objects = objects.context("cannot tell what selects the pod's labels, so choose them with --labels")?;
    let selecting = objects.into_iter().filter_map(|object| {
        let name = format!("{} {}", K::kind(&()), object.name_any());
        Some(Selector::try_from(selector(object)?).map(|selector| Selecting { name, selector }))
    });
    Ok(selecting.collect::<Result<_, _>>()?)
}

fn choose(source: &Labels, claimants: impl Iterator<Item = Selecting>, policies: &[Selecting]) -> Result<Labels> {
    let escaped =
        |labels: &Labels| policies.iter().find(|it| it.selector.matches(source) && !it.selector.matches(labels));
    let mut labels = source.clone();
    labels.retain(|key, _| !CONTROLLERS.iter().any(|prefix| key.starts_with(prefix)));
    for claimant in claimants {
        if claimant.selector.matches(&labels) {
            let without = |key| Labels::from_iter(labels.clone().into_iter().filter(|(other, _)| other != key));
            let ways_out = labels.keys().map(without).filter(|fewer| !claimant.selector.matches(fewer));
            let best = ways_out.min_by_key(|fewer| escaped(fewer).is_some());
            labels =
                best.with_context(|| format!("{} would take it; choose its labels with --labels", claimant.name))?;
        }
    }
    if let Some(policy) = escaped(&labels) {
        bail!(
            "with its source's labels a Service or a controller would take the pod, and without them it would escape {}; \
             choose its labels with --labels",
            policy.name
        );
    }
    Ok(labels)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose_among(source: &str, claimants: &[&str], policies: &[&str]) -> Result<Labels> {
        let selecting =
            |text: &&str| Selecting { name: text.to_string(), selector: parse(text).unwrap().into_iter().collect() };
        choose(
            &parse(source).unwrap(),
            claimants.iter().map(selecting),
            &Vec::from_iter(policies.iter().map(selecting)),
        )
    }

    #[test]
    fn a_pod_leaves_its_sources_owners_and_stays_under_its_policies() {
        let held = "agents.x-k8s.io/sandbox-template-ref-hash=1";
        let source = format!("{held}, agents.x-k8s.io/sandbox-name-hash=2, pod-template-hash=3, app=web, tier=front");
        let labels = choose_among(&source, &["app=web,tier=front", "app=other"], &[held, "app=web", ""]).unwrap();
        assert_eq!(labels, parse(&format!("{held},app=web")).unwrap());
    }

    #[test]
    fn a_label_that_both_a_service_and_a_policy_select_is_left_to_the_user() {
        let error = choose_among("app=web", &["app=web"], &["app=web"]).unwrap_err().to_string();
        assert!(error.contains("would escape app=web") && error.contains("--labels"), "{error}");
    }
}
