//! The benchmark's half that runs on the node.

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    tiffin_bench::node::serve().await
}
