//! Compiles the two things that the agent embeds and hands to pods: the starter, a small program
//! that runs first in a container, and the hook library, which intercepts the CUDA calls of a pod
//! with a fraction of a GPU. Both must work in any image.
//!
//! `starter/` and `hook/` are workspace crates, so Cargo checks, lints and formats them. Cargo
//! cannot produce the embedded copies, though. Stable Cargo cannot depend on another crate's
//! binary, and cannot give one crate its own panic strategy or static linking. A separate build
//! step would break `cargo install --path cli`. So this script calls `rustc` itself, which needs
//! no network and no further tool, and for that reason neither crate may have dependencies.

use std::{
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The hook library has assembly for x86-64, and is loaded by glibc.
const HOOK_TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=starter");
    println!("cargo::rerun-if-changed=hook");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    build_starter(&out_dir.join("starter"))?;
    build_hook(&out_dir.join("hook"))
}

/// The starter is linked statically, because an image may have any C library or none.
fn build_starter(output: &Path) -> Result<()> {
    let flags = ["-Ctarget-feature=+crt-static", "-Copt-level=s"];
    if !compile("starter/main.rs", output, &flags)?.success() {
        return Err("cannot link a static program; install the static C library, such as the \
                    package glibc-static"
            .into());
    }
    Ok(())
}

fn build_hook(output: &Path) -> Result<()> {
    if env::var("TARGET")? != HOOK_TARGET {
        // An empty file tells the agent that there is no hook library for this target.
        return Ok(fs::write(output, "")?);
    }
    let flags = [
        "--crate-type=cdylib",
        "-Copt-level=2",
        "-Clto",
        "-Clink-arg=-nostartfiles",
        "-Clink-arg=-Wl,-Bsymbolic",
        // The agent runs the library as a program, to find out whether it loads in an image.
        "-Clink-arg=-Wl,-e,allot_try_loading",
        // Before glibc 2.34, some of the functions that it calls are in these two libraries.
        "-Clink-arg=-Wl,--no-as-needed,-l:libdl.so.2,-l:libpthread.so.0",
    ];
    if !compile("hook/lib.rs", output, &flags)?.success() {
        return Err("cannot compile the hook library".into());
    }
    Ok(())
}

fn compile(source: &str, output: &Path, flags: &[&str]) -> Result<ExitStatus> {
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.arg(source).arg("--target").arg(env::var("TARGET")?);
    rustc.args(["--edition=2024", "-Cpanic=abort", "-Cstrip=symbols"]).args(flags);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    Ok(rustc.arg("-o").arg(output).status()?)
}
