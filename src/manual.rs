//! `ferrypost man` and `ferrypost completions`.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct ManArgs {
    /// Where the pages go, such as /usr/local/share/man/man1
    directory: PathBuf,
}

impl ManArgs {
    pub fn run(self, command: Command) -> Result<()> {
        fs::create_dir_all(&self.directory)
            .and_then(|()| clap_mangen::generate_to(command, &self.directory))
            .with_context(|| format!("cannot write to {}", self.directory.display()))
    }
}

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell that will read the script
    shell: Shell,
}

impl CompletionsArgs {
    pub fn run(self, mut command: Command) -> Result<()> {
        // The generator panics if a write fails, as one to a closed pipe does.
        let mut script = Vec::new();
        let name = command.get_name().to_owned();
        clap_complete::generate(self.shell, &mut command, name, &mut script);
        Ok(io::stdout().write_all(&script)?)
    }
}
