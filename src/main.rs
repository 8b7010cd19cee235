//! The `shardwright` program.

fn main() -> std::process::ExitCode {
    shardwright_cli::command::run(std::env::args_os()).into()
}
