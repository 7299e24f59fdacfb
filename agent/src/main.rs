//! The `cgwarden` program.

fn main() -> std::process::ExitCode {
    cgwarden::main()
}
