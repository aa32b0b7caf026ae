//! Links the binary at a fixed address on Linux.
//!
//! It starts for every command and every pod, and relocating its megabyte of pointers would double the time to `main`. The
//! heap, the stacks and the C library are still placed at random.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let target = |key| std::env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    if target("OS") == "linux" && target("ENV") == "gnu" && !target("FEATURE").contains("crt-static") {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
