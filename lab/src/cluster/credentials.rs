//! The cluster's certificates and tokens, made anew for each lab.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;

use super::plan::{self, Node};
use crate::cache;
use crate::process::{Run, cmd};

pub const ADMIN: &str = "admin";
/// kube-proxy and the NetworkPolicy enforcer.
pub const NETWORK: &str = "network";
/// tiffin's programs have these accounts' rights and no others, so the tests check the RBAC rules in `manifests/`.
pub const TIFFIN_NODE: &str = "system:serviceaccount:tiffin-system:tiffin-node";
pub const TIFFIN_OPERATOR: &str = "system:serviceaccount:tiffin-system:tiffin-operator";
pub const AGENT_SANDBOX: &str = "system:serviceaccount:agent-sandbox-system:agent-sandbox-controller";

pub fn kubelet(node: Node) -> String {
    format!("system:node:{}", node.name())
}

pub struct Credentials(pub PathBuf);

impl Credentials {
    pub fn create(&self, nodes: u8) -> Result<()> {
        let mut secret = [0; 16];
        File::open("/dev/urandom")?.read_exact(&mut secret)?;
        cache::write(self.file("secret"), hex::encode(secret))?;

        self.certify("ca", None)?;
        self.certify("api", Some(&format!("IP:{},IP:{},DNS:kubernetes.default.svc", plan::LAB_V4, plan::API_SERVICE)))?;
        cmd!("openssl", "genrsa", "-out", self.file("accounts.key"), "2048").quietly()?;
        let mut users = vec![
            (ADMIN.into(), "system:masters"),
            (NETWORK.into(), "system:masters"),
            (TIFFIN_NODE.into(), "system:serviceaccounts"),
            (TIFFIN_OPERATOR.into(), "system:serviceaccounts"),
            (AGENT_SANDBOX.into(), "system:serviceaccounts"),
        ];
        for node in Node::all(nodes) {
            self.certify(&node.name(), Some(&format!("IP:{}", node.v4())))?;
            users.push((kubelet(node), "system:nodes"));
        }
        let lines = users.iter().map(|(user, group)| Ok(format!("{},{user},{user},{group}\n", self.token(user)?)));
        cache::write(self.file("tokens.csv"), lines.collect::<Result<String>>()?)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn token(&self, user: &str) -> Result<String> {
        Ok(cache::sha256(cache::read_text(self.file("secret"))? + user))
    }

    /// `authority` is where the file's reader finds `ca.crt`.
    pub fn kubeconfig(&self, user: &str, authority: &Path) -> Result<String> {
        let server = format!("https://{}:{}", plan::LAB_V4, plan::API_PORT);
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority": authority}}],
            "users": [{"name": "lab", "user": {"token": self.token(user)?}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        });
        Ok(config.to_string())
    }

    /// Makes `NAME.key` and `NAME.crt`: a server's if it has addresses, else the authority's.
    fn certify(&self, name: &str, addresses: Option<&str>) -> Result<()> {
        let openssl = cmd!("openssl", "req", "-x509", "-noenc", "-days", "3650", "-subj", format!("/CN={name}"));
        openssl.args(["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]);
        openssl.args(["-keyout", &format!("{name}.key"), "-out", &format!("{name}.crt")]);
        if let Some(addresses) = addresses {
            openssl.args(["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=critical,CA:FALSE"]);
            openssl.args(["-addext", &format!("subjectAltName={addresses}")]);
        } else {
            openssl.args(["-addext", "keyUsage=critical,keyCertSign"]);
        }
        openssl.current_dir(&self.0).quietly()
    }
}
