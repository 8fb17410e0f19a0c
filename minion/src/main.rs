fn main() -> std::process::ExitCode {
    saltern_minion::main()
}
