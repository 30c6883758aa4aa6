//! From a pod's resources to the size of its VM.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Container, PodSpec, ResourceRequirements};
use tiffin_proto::monitor::{MAX_VCPUS, Size};

const MIB: u64 = 1 << 20;
const MIN_RAM: u64 = 192 * MIB;
/// What containers without a limit have between them.
const DEFAULT_RAM: u64 = 2048 * MIB;
/// For the guest's kernel and agent. Its tables also take a share of all RAM.
const GUEST_RAM: u64 = 64 * MIB;

/// The largest VM that makes sense on this machine.
pub fn capacity() -> Result<Size> {
    let vcpus = std::thread::available_parallelism()?.get().min(MAX_VCPUS.into()) as u8;
    Ok(Size { vcpus, memory: nix::sys::sysinfo::sysinfo()?.ram_total() })
}

/// What a pod asks for. The default is a pod that names no resources.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    /// In thousandths of a CPU.
    cpu: Amount,
    memory: Amount,
}

#[derive(Clone, Copy, Debug, Default)]
struct Amount {
    /// The sum of the limits that are given.
    limits: u64,
    /// The same, with the request of each container that has no limit.
    declared: u64,
    /// The limits cover the whole pod.
    bounded: bool,
}

impl Demand {
    pub fn of_pod(spec: &PodSpec) -> Result<Self> {
        Ok(Self { cpu: Amount::of_pod(spec, "cpu", 1000.0)?, memory: Amount::of_pod(spec, "memory", 1.0)? })
    }

    /// From the sums that containerd puts among a sandbox's annotations.
    pub fn of_sandbox(annotations: &BTreeMap<String, String>) -> Result<Self> {
        let number = |name: &str| -> Result<u64> {
            let key = format!("io.kubernetes.cri.sandbox-{name}");
            let value = annotations.get(&key).map_or(Ok(0), |text| text.parse::<i64>());
            Ok(value.with_context(|| format!("{key} is not a number"))?.max(0) as u64)
        };
        let cpu = number("cpu-quota")?.saturating_mul(1000).checked_div(number("cpu-period")?).unwrap_or(0);
        Ok(Self::of_limits(cpu, number("memory")?))
    }

    pub fn of_limits(millicpus: u64, memory: u64) -> Self {
        Self { cpu: Amount::limit(millicpus), memory: Amount::limit(memory) }
    }

    pub fn size(self, capacity: Size) -> Size {
        let vcpus = self.cpu.declared.div_ceil(1000).clamp(1, capacity.vcpus.into()) as u8;
        Size { vcpus, memory: size_class(self.ram().min(capacity.memory)) }
    }

    /// What the pod has asked for, without the default for containers that have no limit. A clone grows to this.
    pub fn least(self, capacity: Size) -> Size {
        Self { memory: Amount { bounded: true, ..self.memory }, ..self }.size(capacity)
    }

    /// The size of a pod that takes over a VM. That keeps its RAM, which the pod's limit and the node have to allow.
    pub fn take_over(self, source: Size, capacity: Size) -> Result<Size> {
        let mebibytes = source.memory / MIB;
        ensure!(source.memory <= size_class(capacity.memory), "its VM has {mebibytes} MiB of RAM, more than this node");
        self.check_holds(source)?;
        Ok(Size { memory: source.memory.max(self.least(capacity).memory), ..source })
    }

    fn check_holds(self, source: Size) -> Result<()> {
        ensure!(
            !self.memory.bounded || size_class(self.ram().min(source.memory)) >= source.memory,
            "its VM has {} MiB of RAM, and this pod's memory limit of {} MiB is too small for that; \
             give the clone the source's limit",
            source.memory / MIB,
            self.memory.limits / MIB,
        );
        Ok(())
    }

    fn ram(self) -> u64 {
        let Amount { limits, declared, bounded } = self.memory;
        let needed = declared.saturating_add(declared / 50 + GUEST_RAM);
        if bounded { needed } else { needed.max(limits.saturating_add(DEFAULT_RAM)) }
    }
}

impl Amount {
    /// Zero means no limit, as it does to the kubelet.
    fn limit(limit: u64) -> Self {
        Self { limits: limit, declared: limit, bounded: limit > 0 }
    }

    fn of(resources: Option<&ResourceRequirements>, name: &str, scale: f64) -> Result<Self> {
        let [limit, request] =
            [resources.and_then(|it| it.limits.as_ref()), resources.and_then(|it| it.requests.as_ref())]
                .map(|all| all.and_then(|all| all.get(name)).map_or(Ok(0), |amount| quantity(&amount.0, scale)));
        let limit = Self::limit(limit?);
        Ok(Self { declared: limit.declared.max(request?), ..limit })
    }

    /// The most that runs at once: an init container and the sidecars before it, or all the rest.
    fn of_pod(spec: &PodSpec, name: &str, scale: f64) -> Result<Self> {
        let whole_pod = Self::of(spec.resources.as_ref(), name, scale)?;
        if whole_pod.bounded {
            return Ok(whole_pod);
        }
        let mut running = Self { bounded: true, ..Self::default() };
        let mut peak = Self { bounded: true, ..whole_pod };
        let init = spec.init_containers.iter().flatten().map(|container| (container, is_sidecar(container)));
        for (container, stays) in init.chain(spec.containers.iter().map(|container| (container, true))) {
            let now = running.combine(Self::of(container.resources.as_ref(), name, scale)?, u64::saturating_add);
            peak = peak.combine(now, u64::max);
            if stays {
                running = now;
            }
        }
        Ok(peak)
    }

    fn combine(self, other: Self, by: fn(u64, u64) -> u64) -> Self {
        Self {
            limits: by(self.limits, other.limits),
            declared: by(self.declared, other.declared),
            bounded: self.bounded && other.bounded,
        }
    }
}

/// For an init container.
pub fn is_sidecar(container: &Container) -> bool {
    container.restart_policy.as_deref() == Some("Always")
}

/// Rounds up to 1, 1.25, 1.5 or 1.75 times a power of two, so that few templates serve all pods.
fn size_class(bytes: u64) -> u64 {
    let bytes = bytes.max(MIN_RAM);
    bytes.next_multiple_of(1 << (bytes.ilog2() - 2))
}

/// A Kubernetes quantity, times `scale`.
pub fn quantity(text: &str, scale: f64) -> Result<u64> {
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip(1..).map(|(unit, n)| (unit, 1024f64.powi(n)));
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].into_iter().zip(-3..);
    binary
        .chain(decimal.map(|(unit, n)| (unit, 1000f64.powi(n))))
        .find_map(|(unit, factor)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * factor))
        .map(|number| (number * scale).round() as u64)
        .with_context(|| format!("{text:?} is not a quantity"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const NODE: Size = Size { vcpus: 8, memory: 64 << 30 };

    fn demand(spec: Value) -> Demand {
        Demand::of_pod(&serde_json::from_value(spec).unwrap()).unwrap()
    }

    fn size(spec: Value) -> (u8, u64) {
        let size = demand(spec).size(NODE);
        (size.vcpus, size.memory / MIB)
    }

    fn limited(cpu: &str, memory: &str) -> Value {
        json!({"name": "c", "resources": {"limits": {"cpu": cpu, "memory": memory}}})
    }

    #[test]
    fn limits_size_the_vm_within_the_node() {
        assert_eq!(size(json!({"containers": [limited("100m", "16Mi")]})), (1, 192));
        assert_eq!(size(json!({"containers": [limited("1", "128Mi")]})), (1, 224));
        assert_eq!(size(json!({"containers": [limited("1500m", "512Mi"), limited("1", "512Mi")]})), (3, 1280));
        assert_eq!(size(json!({"containers": [limited("1k", "8Ei"), limited("1", "8Ei")]})), (8, 64 << 10));
    }

    #[test]
    fn a_container_without_a_limit_brings_the_default() {
        let requests = |cpu, memory| json!({"name": "c", "resources": {"requests": {"cpu": cpu, "memory": memory}}});
        assert_eq!(Demand::default().size(NODE), Size { vcpus: 1, memory: DEFAULT_RAM });
        assert_eq!(size(json!({"containers": [requests("10m", "64Mi")]})), (1, 2048));
        assert_eq!(size(json!({"containers": [requests("2", "4Gi")]})), (2, 5120));
        assert_eq!(size(json!({"containers": [{"name": "free"}, limited("2", "1Gi")]})), (2, 3072));
    }

    #[test]
    fn init_containers_count_alone_and_sidecars_throughout() {
        let mut sidecar = limited("1", "256Mi");
        sidecar["restartPolicy"] = json!("Always");
        let main = [limited("1", "256Mi")];
        assert_eq!(size(json!({"initContainers": [limited("3", "128Mi"), sidecar], "containers": main})), (3, 640));
        assert_eq!(size(json!({"initContainers": [sidecar, limited("3", "512Mi")], "containers": main})), (4, 896));
    }

    #[test]
    fn pod_level_limits_win() {
        assert_eq!(
            size(json!({"resources": limited("2", "256Mi")["resources"], "containers": [{"name": "c"}]})),
            (2, 384)
        );
    }

    #[test]
    fn a_sandbox_is_sized_by_containerds_sums() {
        let size = |values: [&str; 3]| {
            let keys = ["cpu-quota", "cpu-period", "memory"].map(|name| format!("io.kubernetes.cri.sandbox-{name}"));
            Demand::of_sandbox(&keys.into_iter().zip(values.map(String::from)).collect()).unwrap().size(NODE)
        };
        assert_eq!(size(["150000", "100000", "536870912"]), Size { vcpus: 2, memory: 640 * MIB });
        assert_eq!(size(["-1", "0", "0"]), Demand::default().size(NODE));
    }

    #[test]
    fn a_clones_limit_must_hold_its_source() {
        let with_limit = |memory| demand(json!({"containers": [limited("1", memory)]}));
        let source = with_limit("512Mi").size(NODE);
        with_limit("500Mi").check_holds(source).unwrap();
        with_limit("8Ei").check_holds(source).unwrap();
        Demand::default().check_holds(NODE).unwrap();
        assert!(with_limit("256Mi").check_holds(source).unwrap_err().to_string().contains("limit of 256 MiB"));
    }

    #[test]
    fn quantities_have_all_their_forms() {
        for (text, value) in
            [("1.5Gi", 3 << 29), ("129M", 129_000_000), ("12e3", 12_000), ("2000m", 2), ("1E", 10u64.pow(18))]
        {
            assert_eq!(quantity(text, 1.0).unwrap(), value, "{text}");
        }
        assert!(quantity("1GB", 1.0).is_err());
    }

    #[test]
    fn a_size_class_is_whole_huge_pages_and_wastes_under_a_quarter() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let bits = rng.u32(28..44);
            let bytes = rng.u64(MIN_RAM..1 << bits);
            let class = size_class(bytes);
            assert!((bytes..=bytes + bytes / 4).contains(&class) && class.is_multiple_of(2 * MIB), "{bytes}");
            assert_eq!(size_class(class), class);
        }
    }
}
