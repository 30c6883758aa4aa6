//! `kubectl tiffin tree`

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::Serialize;
use tiffin_api::{Annotations, Snapshot, Start};

use super::import::is_imported;
use crate::session::Session;

/// Names are as kubectl takes them, such as `pod/a`.
#[derive(Serialize)]
struct Member {
    name: String,
    parent: Option<String>,
    status: String,
}

pub async fn tree(session: &Session) -> Result<()> {
    let (snapshots, pods, all) = (session.api::<Snapshot>(), session.api::<Pod>(), Default::default());
    let (snapshots, pods) = tokio::try_join!(snapshots.list(&all), pods.list(&all))?;
    let mut members = Vec::from_iter(snapshots.iter().map(of_snapshot).chain(pods.iter().map(of_pod)));
    let parents: HashSet<_> = members.iter().filter_map(|member| member.parent.clone()).collect();
    members.retain(|it| it.name.starts_with("snapshot/") || it.parent.is_some() || parents.contains(&it.name));
    if members.is_empty() {
        session.screen.note(&format!("No snapshots or forks in namespace {}.", session.client.default_namespace()));
    }
    let names = Vec::from_iter(members.iter().map(|member| &*member.name)).join("\n");
    session.screen.print(&members, &names, &draw(&members))
}

fn of_snapshot(snapshot: &Snapshot) -> Member {
    let status = snapshot.status.clone().unwrap_or_default();
    let origin = match status.source {
        _ if is_imported(snapshot) => ", from a file".into(),
        Some(found) => format!(", of pod/{}", found.pod),
        None => String::new(),
    };
    Member {
        name: format!("snapshot/{}", snapshot.name_any()),
        parent: status.contents.parent.map(|name| format!("snapshot/{name}")),
        status: format!("{:?}{origin}", snapshot.phase().0),
    }
}

fn of_pod(pod: &Pod) -> Member {
    let start = Annotations::of_pod(&pod.name_any(), pod.annotations()).ok().and_then(|it| it.start);
    Member {
        name: format!("pod/{}", pod.name_any()),
        parent: start.map(|start| match start {
            Start::Fork(name) => format!("pod/{name}"),
            Start::Restore(name) => format!("snapshot/{name}"),
        }),
        status: pod.status.as_ref().and_then(|status| status.phase.clone()).unwrap_or_default(),
    }
}

fn draw(members: &[Member]) -> String {
    let names: HashSet<_> = members.iter().map(|member| &member.name).collect();
    let mut children = BTreeMap::<_, Vec<_>>::new();
    for member in members {
        children.entry(member.parent.as_ref().filter(|parent| names.contains(parent))).or_default().push(member);
    }
    // Names that were used again can make a ring, which has no root. So every member gets a turn as one.
    let roots = children.remove(&None).unwrap_or_default().into_iter().chain(members);
    let mut stack = Vec::from_iter(roots.rev().map(|root| (root, String::new(), String::new())));
    let (mut text, mut drawn) = (String::new(), HashSet::new());
    while let Some((member, branch, indent)) = stack.pop() {
        if !drawn.insert(&member.name) {
            continue;
        }
        let lost = member.parent.as_ref().filter(|parent| !names.contains(parent));
        let lost = lost.map(|parent| format!(" (from {parent}, which is gone)")).unwrap_or_default();
        text += &format!("{branch}{}  {}{lost}\n", member.name, member.status);
        for (index, child) in children.remove(&Some(&member.name)).into_iter().flatten().rev().enumerate() {
            let (twig, trunk) = if index == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            stack.push((child, format!("{indent}{twig}"), format!("{indent}{trunk}")));
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(name: impl ToString, parent: Option<impl ToString>) -> Member {
        Member { name: name.to_string(), parent: parent.map(|it| it.to_string()), status: "ok".into() }
    }

    #[test]
    fn each_member_is_under_its_parent() {
        let family = [("c", Some("b")), ("a", None), ("b", Some("a")), ("d", Some("a")), ("e", Some("x"))];
        let drawing = "a  ok\n├─ b  ok\n│  └─ c  ok\n└─ d  ok\ne  ok (from x, which is gone)\n";
        assert_eq!(draw(&family.map(|(name, parent)| member(name, parent))), drawing);
    }

    #[test]
    fn any_family_is_drawn_with_each_member_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let family = Vec::from_iter((0..8).map(|name| member(name, Some(rng.u8(..10)).filter(|it| *it != 9))));
            let drawing = draw(&family);
            assert!((0..8).all(|name| drawing.matches(&format!("{name}  ok")).count() == 1), "{drawing}");
        }
    }
}
