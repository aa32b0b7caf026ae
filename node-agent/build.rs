//! Compiles what the agent carries inside it for pods: the starter and the hook library. Both must work in any image.

use std::{env, error::Error, fs, path::Path, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=starter");
    println!("cargo::rerun-if-changed=hook");
    if !compile("starter/main.rs", "starter", &["-Ctarget-feature=+crt-static", "-Copt-level=s"])? {
        return Err(
            "cannot link a static program; install the static C library, such as the package glibc-static".into()
        );
    }
    if env::var("TARGET")? != "x86_64-unknown-linux-gnu" {
        return Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("hook"), "")?);
    }
    // Before glibc 2.34, some of the functions that it calls are in these two libraries.
    let linking = "-Clink-arg=-Wl,-Bsymbolic,-e,allot_try_loading,--no-as-needed,-l:libdl.so.2,-l:libpthread.so.0";
    let flags =
        ["--crate-type=cdylib", "-Copt-level=2", "-Clto", "-Clink-arg=-nostartfiles", linking];
    compile("hook/lib.rs", "hook", &flags)?
        .then_some(())
        .ok_or("cannot compile the hook library".into())
}

fn compile(source: &str, name: &str, flags: &[&str]) -> Result<bool, Box<dyn Error>> {
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args([
        source,
        "--edition=2024",
        "--target",
        &env::var("TARGET")?,
        "-Cpanic=abort",
        "-Cstrip=symbols",
    ]);
    rustc.args(flags).args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    Ok(rustc.arg("-o").arg(Path::new(&env::var("OUT_DIR")?).join(name)).status()?.success())
}
