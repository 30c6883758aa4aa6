fn main() {
    // Relocating the shim would dirty 400 KiB of memory in each pod, and slow each start.
    println!("cargo::rustc-link-arg-bins=-no-pie");
    println!("cargo::rustc-link-arg-bins=-static");
    println!("cargo::rerun-if-changed=build.rs");
}
