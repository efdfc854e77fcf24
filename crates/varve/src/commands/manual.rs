//! `varve completions` and `varve manual`, both made from the command line's own description.

use crate::cli::Cli;
use crate::error::{Context, Result};
use clap::CommandFactory;
use clap_mangen::Man;
use std::io::{self, Write};

pub fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = vec![];
    clap_complete::generate(shell, &mut Cli::command(), "varve", &mut script);
    io::stdout().write_all(&script).context("cannot print")
}

/// Each command's help, as it is shown, is a subsection.
fn add_commands(command: &mut clap::Command, page: &mut Vec<u8>) -> io::Result<()> {
    for inner in command.get_subcommands_mut().filter(|inner| inner.get_name() != "help") {
        if inner.has_subcommands() {
            add_commands(inner, page)?;
            continue;
        }
        writeln!(page, ".SS \"{}\"\n.nf", inner.get_bin_name().unwrap_or_default())?;
        for line in inner.render_help().to_string().lines() {
            writeln!(page, "\\&{}", line.replace('\\', r"\e").replace('-', r"\-"))?;
        }
        writeln!(page, ".fi")?;
    }
    Ok(())
}

pub fn page() -> Result<()> {
    let (mut command, mut page) = (Cli::command().term_width(72), vec![]);
    command.build();
    let man = Man::new(command.clone());
    let sections = [
        Man::render_title,
        Man::render_name_section,
        Man::render_synopsis_section,
        Man::render_options_section,
    ];
    let mut print = || {
        sections.iter().try_for_each(|render| render(&man, &mut page))?;
        writeln!(page, ".SH COMMANDS")?;
        add_commands(&mut command, &mut page)?;
        io::stdout().write_all(&page)
    };
    print().context("cannot print")
}
