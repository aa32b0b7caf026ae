fn main() -> std::process::ExitCode {
    allot::main()
}
