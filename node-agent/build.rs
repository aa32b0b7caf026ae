//! Compiles the starter, which the agent carries inside it. It is linked statically, so that it runs in any image.

use std::{env, error::Error, path::Path, process::Command};

const SOURCE: &str = "starter/main.rs";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=starter");
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args([SOURCE, "--edition=2024", "--target", &env::var("TARGET")?]);
    rustc.args(["-Ctarget-feature=+crt-static", "-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols"]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    if !rustc.arg("-o").arg(Path::new(&env::var("OUT_DIR")?).join("starter")).status()?.success() {
        return Err(
            "cannot link a static program; install the static C library, such as the package glibc-static".into()
        );
    }
    Ok(())
}
