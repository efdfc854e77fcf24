//! `varve size`.

use super::size_report as report;
use crate::client::Client;
use crate::directory::Directory;
use crate::error::{Context, Error, Result};
use crate::output::Output;
use serde_json::json;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use varve_admin::wire::WorkingSet;
use varve_sizing::{EXAMPLE, MOST_FILE_BYTES, MOST_NODES, Software, Spec, plan};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true), after_help = "\
The results are a model's; docs/sizing.md says how far it has been checked. Only --cluster needs a running
node. It exits 1 if the workloads do not fit.

Examples:
  varve size --example
  varve size plan.toml
  varve size plan.toml --nodes 8
  varve size --cluster")]
pub struct Size {
    /// Workloads and hardware in TOML, or - for standard input
    #[arg(group = "what")]
    file: Option<PathBuf>,
    /// Print a file to start from
    #[arg(long, group = "what")]
    example: bool,
    /// Ask the running cluster for its working set, and what more flash would gain
    #[arg(long, group = "what")]
    cluster: bool,
    /// Say what so many nodes do, instead of how many are needed
    #[arg(long, conflicts_with_all = ["example", "cluster"])]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MOST_NODES)))]
    nodes: Option<u32>,
    /// Take each workload alone, instead of all at once. It then exits 0 whether or not they fit
    #[arg(long, conflicts_with_all = ["example", "cluster"])]
    each: bool,
    /// Use Varve's own design and costs, whatever the file's [software] says
    #[arg(long, conflicts_with_all = ["example", "cluster"])]
    varve: bool,
}

fn load(path: &Path) -> Result<Spec> {
    let cannot = format!("cannot read {}", path.display());
    let source: Box<dyn Read> = match path == "-" {
        true => Box::new(std::io::stdin()),
        false => Box::new(std::fs::File::open(path).context(&cannot)?),
    };
    let mut bytes = vec![];
    source.take(MOST_FILE_BYTES as u64 + 1).read_to_end(&mut bytes).context(&cannot)?;
    varve_sizing::read(&bytes).map_err(|mistake| Error::invalid(format!("{}: {mistake}", path.display())))
}

impl Size {
    pub async fn run(self, directory: &Directory, output: Output) -> Result<ExitCode> {
        let Some(path) = &self.file else {
            if self.example {
                output.show(&json!({"example": EXAMPLE}), EXAMPLE.lines().map(str::to_owned))?;
            } else {
                let found: WorkingSet = Client::connect(directory).await?.get_slowly("/working-set").await?;
                output.show(&found, report::working_set(&found))?;
            }
            return Ok(ExitCode::SUCCESS);
        };
        let mut spec = load(path)?;
        if let Some(nodes) = self.nodes {
            spec = spec.with_nodes(nodes);
        }
        if self.varve {
            spec = spec.with_software(Software::VARVE);
        }
        if self.each {
            let plans: Vec<_> = spec.each().iter().map(plan).collect();
            output.show(&json!({"plans": plans}), report::each(&plans))?;
            return Ok(ExitCode::SUCCESS);
        }
        let plan = plan(&spec);
        output.show(&plan, report::whole(&plan))?;
        Ok(super::exit_code(plan.fits))
    }
}
