fn main() {
    // The console's files are compiled in, and a new one would otherwise go unnoticed.
    println!("cargo::rerun-if-changed=console");
}
