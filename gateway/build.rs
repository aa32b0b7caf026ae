fn main() {
    // `include_dir!` compiles the console's files in, but Cargo would not notice a new one.
    println!("cargo::rerun-if-changed=console");
}
