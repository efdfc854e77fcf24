//! `varve recover`.

use crate::args;
use crate::directory::Directory;
use crate::error::{Error, Result};
use crate::output::{self, Output};
use varve_admin::words::count;
use varve_node::{DriveSpec, Node};

#[derive(clap::Args)]
#[command(after_help = "\
The node must be stopped. Settings such as --listen are not on the drives: give them to `varve up` again.

Examples:
  varve recover --drive /dev/nvme1n1 /dev/nvme2n1 /dev/nvme3n1
  varve recover --dir /var/lib/varve --drive /srv/a.img --drive /srv/b.img")]
pub struct Recover {
    /// The node's drives, all that can still be read
    #[arg(long = "drive", value_name = "PATH", required = true, num_args = 1.., value_parser = args::drive::parse)]
    drives: Vec<DriveSpec>,
    /// Go on although so many drives are absent that recent changes may be lost
    #[arg(long)]
    force: bool,
}

impl Recover {
    pub async fn run(self, directory: &Directory, output: Output) -> Result<()> {
        // Other options are let by, so that the flags of `varve up` can be pasted here.
        if self.drives.iter().any(|drive| drive.wipe) {
            return Err(Error::invalid("recover reads drives and never wipes one; leave out `,wipe`"));
        }
        output::start_log()?;
        let _lock = directory.lock()?;
        let paths: Vec<_> = self.drives.into_iter().map(|drive| drive.path).collect();
        let recovered = Node::recover(directory.path(), &paths, self.force).await?;

        let (pools, drives) =
            (count(recovered.pools as u64, "pool"), count(recovered.drives_found as u64, "drive"));
        let mut lines = vec![format!("Recovered {pools} from {drives} into {}.", directory.path().display())];
        lines.extend(
            recovered
                .drives_missing
                .iter()
                .map(|path| format!("Not found: the drive last at {}", path.display())),
        );
        lines.push("Start the node with `varve up`; it knows its drives.".to_owned());
        output.show(&recovered, lines)
    }
}
