//! A CNI plugin that follows `ptp`, and leaves the pod's network as overlays such as Cilium and Calico do: addresses
//! without a subnet, a gateway that only a static neighbour entry finds, and routes with less MTU than the device.

use std::{env, io};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process::{Run, cmd};

const ROUTE_MTU: u32 = 1370;

pub fn plugin() -> Result<()> {
    if env::var("CNI_COMMAND")? != "ADD" {
        return Ok(());
    }
    let config: Value = serde_json::from_reader(io::stdin())?;
    let result = &config["prevResult"];
    let device = env::var("CNI_IFNAME")?;
    let node_mac = result["interfaces"][0]["mac"].as_str().context("ptp gave no interface")?;
    let mut script = format!("address flush dev {device} scope global\n");
    for ip in result["ips"].as_array().context("ptp gave no addresses")? {
        let (address, _) = ip["address"].as_str().and_then(|it| it.split_once('/')).context("ptp gave no address")?;
        let (gateway, flags) = if address.contains(':') { ("fe80::1", "nodad") } else { ("169.254.1.1", "") };
        script += &format!(
            "address add {address} dev {device} {flags}
            neighbour add {gateway} lladdr {node_mac} dev {device} nud permanent
            route add default via {gateway} dev {device} onlink mtu {ROUTE_MTU}\n"
        );
    }
    let enter = format!("--net={}", env::var("CNI_NETNS")?);
    // IPv4's routes go with its address, but IPv6's would stay.
    let apply = r#"ip -6 route flush proto boot && echo "$0" | ip -batch -"#;
    cmd!("nsenter", enter, "sh", "-c", apply, script).quietly()?;
    println!("{result}");
    Ok(())
}
