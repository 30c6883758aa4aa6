//! One spec run in three ways: under runc as the control, under tiffin, and as a fork of that.

use anyhow::{Context, Result, anyhow};

use crate::{Namespace, Pod, Spec};

impl Namespace {
    /// Starts `NAME-runc`, `NAME` and `NAME-fork`, in that order. All have the spec's labels and annotations.
    pub fn start_each_way(&self, spec: Spec) -> Result<[Pod<'_>; 3]> {
        let control = self.submit(spec.control())?;
        let source = self.start(spec)?;
        let clone = source.spec.clone().named(&format!("{}-fork", source.name()));
        let clone = self.start(clone.annotate("tiffin.dev/fork-from", source.name()))?;
        Ok([control.ready()?, source, clone])
    }

    /// The fork is taken before any check, so each sees the pod as it started.
    pub fn check_each_way(&self, spec: Spec, check: impl Fn(&Pod) -> Result<()>) -> Result<()> {
        check_each(&self.start_each_way(spec)?, check)
    }
}

pub fn check_each(pods: &[Pod], check: impl Fn(&Pod) -> Result<()>) -> Result<()> {
    pods.iter().try_for_each(|pod| {
        // A failed assertion does not say which pod it was.
        println!("checking {}", pod.name());
        check(pod).with_context(|| format!("pod {}", pod.name()))
    })
}

/// For checks that mostly wait for the kubelet.
pub fn check_together(pods: &[Pod], check: impl Fn(&Pod) -> Result<()> + Sync) -> Result<()> {
    std::thread::scope(|scope| {
        // A failed assertion names its thread.
        let thread = |pod: &Pod| std::thread::Builder::new().name(pod.name().into());
        let threads = pods.iter().map(|pod| thread(pod).spawn_scoped(scope, || check(pod)));
        let outcomes = pods.iter().zip(threads.collect::<Result<Vec<_>, _>>()?).map(|(pod, thread)| {
            let outcome = thread.join().unwrap_or_else(|_| Err(anyhow!("a check failed")));
            outcome.with_context(|| format!("pod {}", pod.name()))
        });
        Vec::from_iter(outcomes).into_iter().collect()
    })
}
