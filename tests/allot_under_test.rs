//! The `allot` program, for the system tests to run.
//!
//! Cargo gives a test only the binaries of its package, so this package links the program again.
//! That way a test never runs a stale build.

fn main() -> std::process::ExitCode {
    allot::main()
}
