//! A pod checkpoint's directory, and its record of how each container was started. docs/cri.md has the format.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const ARCHIVE: &str = "pod.tar";
pub const RECORD: &str = "containers.json";
const VERSION: u32 = 1;

/// It is stored for good, so a field can only be added, with a default.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    pub containers: BTreeMap<String, Process>,
}

/// All of a container's configuration that a running process keeps, with the image's defaults filled in.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    image_id: String,
    image_name: String,
    args: Vec<String>,
    working_directory: String,
    /// Without `HOSTNAME`, which is each pod's own.
    environment: BTreeMap<String, String>,
    uid: u32,
    gid: u32,
    groups: BTreeSet<u32>,
    capabilities: BTreeSet<String>,
    no_new_privileges: bool,
    privileged: bool,
    /// The CRI's profile type, and a local profile's path. The rules of the default one change with containerd.
    seccomp: Option<(u32, String)>,
    read_only_root: bool,
    masked_paths: BTreeSet<String>,
    read_only_paths: BTreeSet<String>,
    /// The CRI's namespace mode.
    pid_namespace: u32,
    terminal: bool,
    stdin: bool,
}

impl Record {
    pub fn new(containers: BTreeMap<String, Process>) -> Self {
        Self { version: VERSION, containers }
    }

    pub fn read(directory: &Path) -> Result<Self> {
        let json: Value = serde_json::from_reader(BufReader::new(File::open(directory.join(RECORD))?))?;
        let version = &json["version"];
        ensure!(version == VERSION, "it has the version {version}, and this tiffin reads only {VERSION}");
        Ok(Self::deserialize(json)?)
    }
}

impl Process {
    /// `info` is that of containerd's verbose `ContainerStatus`.
    pub fn new(image_id: &str, info: &Value) -> Result<Self> {
        let (spec, process) = (&info["runtimeSpec"], &info["runtimeSpec"]["process"]);
        ensure!(process.is_object(), "it has no process");
        let security = &info["config"]["linux"]["security_context"];
        let variables: Vec<String> = field(&process["env"])?;
        let variables = variables.iter().filter_map(|pair| pair.split_once('=')).filter(|pair| pair.0 != "HOSTNAME");
        Ok(Self {
            image_id: image_id.into(),
            image_name: field(&spec["annotations"]["io.kubernetes.cri.image-name"])?,
            args: field(&process["args"])?,
            working_directory: field(&process["cwd"])?,
            environment: variables.map(|(name, value)| (name.into(), value.into())).collect(),
            uid: field(&process["user"]["uid"])?,
            gid: field(&process["user"]["gid"])?,
            groups: field(&process["user"]["additionalGids"])?,
            capabilities: field(&process["capabilities"]["bounding"])?,
            no_new_privileges: field(&process["noNewPrivileges"])?,
            privileged: field(&security["privileged"])?,
            seccomp: match spec["linux"]["seccomp"] {
                Value::Null => None,
                _ => {
                    Some((field(&security["seccomp"]["profile_type"])?, field(&security["seccomp"]["localhost_ref"])?))
                }
            },
            read_only_root: field(&spec["root"]["readonly"])?,
            masked_paths: field(&spec["linux"]["maskedPaths"])?,
            read_only_paths: field(&spec["linux"]["readonlyPaths"])?,
            pid_namespace: field(&security["namespace_options"]["pid"])?,
            terminal: field(&process["terminal"])?,
            stdin: field(&info["config"]["stdin"])?,
        })
    }

    /// What `wanted` asks for and this process does not have. It shows no values, since they may be secrets.
    pub fn differences(&self, wanted: &Self) -> Vec<String> {
        let variables: BTreeSet<_> = self.environment.keys().chain(wanted.environment.keys()).collect();
        let changed = variables.into_iter().filter(|&name| self.environment.get(name) != wanted.environment.get(name));
        let changed = Vec::from_iter(changed);
        let aspects = [
            ("image", (&self.image_id, &self.image_name) == (&wanted.image_id, &wanted.image_name)),
            ("command or args", self.args == wanted.args),
            ("working directory", self.working_directory == wanted.working_directory),
            (&format!("environment {changed:?}"), changed.is_empty()),
            ("user", self.uid == wanted.uid),
            ("groups", (self.gid, &self.groups) == (wanted.gid, &wanted.groups)),
            ("capabilities", self.capabilities == wanted.capabilities),
            ("no_new_privs", self.no_new_privileges == wanted.no_new_privileges),
            ("privileged", self.privileged == wanted.privileged),
            ("seccomp profile", self.seccomp == wanted.seccomp),
            ("readonly_rootfs", self.read_only_root == wanted.read_only_root),
            ("masked_paths", self.masked_paths == wanted.masked_paths),
            ("readonly_paths", self.read_only_paths == wanted.read_only_paths),
            ("process namespace", self.pid_namespace == wanted.pid_namespace),
            ("tty", self.terminal == wanted.terminal),
            ("stdin", self.stdin || !wanted.stdin),
        ];
        aspects.into_iter().filter(|(_, fits)| !fits).map(|(aspect, _)| aspect.into()).collect()
    }
}

/// Go leaves out a field that has its zero value.
fn field<T: DeserializeOwned + Default>(json: &Value) -> Result<T> {
    Ok(Option::deserialize(json)?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn info() -> Value {
        json!({
            "config": {"linux": {"security_context": {"namespace_options": {"pid": 1}}}, "stdin": true},
            "runtimeSpec": {
                "annotations": {"io.kubernetes.cri.image-name": "lab.test/busybox:latest"},
                "linux": {"maskedPaths": ["/proc/kcore"], "readonlyPaths": ["/proc/sys"], "seccomp": {}},
                "process": {
                    "args": ["sleep", "9"],
                    "capabilities": {"bounding": ["CAP_KILL", "CAP_CHOWN"]},
                    "cwd": "/",
                    "env": ["PATH=/bin", "HOSTNAME=source", "TOKEN=a=b"],
                    "user": {"uid": 0, "gid": 0, "additionalGids": [0, 10]},
                },
            },
        })
    }

    fn process(info: &Value) -> Process {
        Process::new("sha256:1f", info).unwrap()
    }

    fn differences_with(path: &str, value: Value) -> String {
        let mut wanted = info();
        *path.split(' ').fold(&mut wanted, |json, key| &mut json[key]) = value;
        process(&info()).differences(&process(&wanted)).join(", ")
    }

    #[test]
    fn a_record_of_the_first_version_stays_readable_and_a_newer_one_is_refused() {
        let record = Record::read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/v1")).unwrap();
        assert_eq!(record, Record::new([("main".into(), process(&info()))].into()));

        let newer = tempfile::tempdir().unwrap();
        std::fs::write(newer.path().join(RECORD), r#"{"version": 2}"#).unwrap();
        assert!(Record::read(newer.path()).unwrap_err().to_string().contains("version 2"));
    }

    #[test]
    fn each_change_that_a_process_cannot_follow_is_named() {
        for (path, value, named) in [
            ("runtimeSpec annotations io.kubernetes.cri.image-name", json!("other"), "image"),
            ("runtimeSpec process args", json!(["sleep 9"]), "command or args"),
            ("runtimeSpec process cwd", json!("/tmp"), "working directory"),
            ("runtimeSpec process env", json!(["NEW=", "TOKEN=a=c"]), r#"environment ["NEW", "PATH", "TOKEN"]"#),
            ("runtimeSpec process user uid", json!(1), "user"),
            ("runtimeSpec process user gid", json!(1), "groups"),
            ("runtimeSpec process user additionalGids", json!([0]), "groups"),
            ("runtimeSpec process capabilities", json!({}), "capabilities"),
            ("runtimeSpec process noNewPrivileges", json!(true), "no_new_privs"),
            ("runtimeSpec process terminal", json!(true), "tty"),
            ("runtimeSpec linux seccomp", Value::Null, "seccomp profile"),
            ("runtimeSpec linux maskedPaths", json!([]), "masked_paths"),
            ("runtimeSpec linux readonlyPaths", json!([]), "readonly_paths"),
            ("runtimeSpec root readonly", json!(true), "readonly_rootfs"),
            ("config linux security_context seccomp localhost_ref", json!("/own.json"), "seccomp profile"),
            ("config linux security_context privileged", json!(true), "privileged"),
            ("config linux security_context namespace_options", json!({}), "process namespace"),
        ] {
            assert_eq!(differences_with(path, value), named, "{path}");
        }
        assert_eq!(process(&info()).differences(&Process::new("sha256:2e", &info()).unwrap()), ["image"]);
        assert_eq!(Process { stdin: false, ..process(&info()) }.differences(&process(&info())), ["stdin"]);
    }

    #[test]
    fn the_hostname_the_order_of_variables_and_a_closed_input_are_no_difference() {
        assert_eq!(differences_with("runtimeSpec process env", json!(["TOKEN=a=b", "HOSTNAME=new", "PATH=/bin"])), "");
        assert_eq!(differences_with("config stdin", Value::Null), "");
    }
}
