//! `varve recover`.

use crate::args;
use crate::directory::{Directory, Lock};
use crate::error::{Error, Result};
use crate::forming::TermFlags;
use crate::output::{self, Output};
use crate::settings::{PlaceFlags, Settings};
use serde::Serialize;
use std::net::SocketAddr;
use std::time::Duration;
use varve_admin::words::count;
use varve_node::{DriveSpec, Node, Salvage};
use varve_quorum::{Charter, Draft};

/// Long enough to go round the machines whose directories are lost.
const TOKEN_LIFE: Duration = Duration::from_secs(86_400);

#[derive(clap::Args)]
#[command(after_help = "\
The node must be stopped. Settings such as --listen are not on the drives: give them to `varve up` again.

In a cluster, run this on one node only, if possible one that still has its directory. It makes a new etcd, \
and the other nodes follow.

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
    #[command(flatten)]
    terms: TermFlags,
    #[command(flatten)]
    place: PlaceFlags,
}

impl Recover {
    pub async fn run(self, directory: &Directory, output: Output) -> Result<()> {
        // Other options are let by, so that the flags of `varve up` can be pasted here.
        if self.drives.iter().any(|drive| drive.wipe) {
            return Err(Error::invalid("recover reads drives and never wipes one; leave out `,wipe`"));
        }
        output::start_log(false)?;
        let lock = directory.lock()?;
        let paths: Vec<_> = self.drives.iter().map(|drive| drive.path.clone()).collect();
        let (charter, share) = (Charter::read(directory.path())?, Node::read_share(&paths).await);
        let (has_charter, charter) = (charter.is_some(), charter.filter(Charter::is_formed));
        let clustered = |share: &Salvage| share.map().nodes.iter().any(|node| !node.address.is_empty());
        if charter.is_some() || share.as_ref().is_ok_and(clustered) {
            return self.recover_cluster(&lock, charter, share?, output).await;
        }
        if self.terms.any() || self.place.any() {
            share?;
            let advice = "give --listen and the flags for a cluster to `varve up` afterwards";
            return Err(Error::invalid(format!("the drives are a single machine's; {advice}")));
        }
        if has_charter {
            let path = directory.path().display();
            return Err(Error::invalid(format!(
                "{path} was meant for a cluster; recover into an empty --dir"
            )));
        }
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

    async fn recover_cluster(
        self,
        lock: &Lock<'_>,
        old: Option<Charter>,
        share: Salvage,
        output: Output,
    ) -> Result<()> {
        #[derive(Serialize)]
        struct Begun {
            cluster_id: String,
            node: u32,
            nodes: usize,
            token: String,
            /// The other nodes still trust this one, so those that have their directories need no token.
            kept_authority: bool,
        }
        let (dir, node, map) = (lock.directory().path(), share.host(), share.map().clone());
        let remembered = lock.directory().read()?;
        let placed = self.place.listen.is_some() || self.place.cluster_listen.is_some();
        let settings = self.place.apply(remembered.unwrap_or_else(|| {
            let record = map.node(node).filter(|_| !placed);
            record.and_then(|record| last_place(&record.client_address, &record.address)).unwrap_or_default()
        }))?;
        let (terms, kept_authority) = (self.terms.apply(old.as_ref().map(Charter::terms))?, old.is_some());

        let draft = Draft::for_recovery(settings.site(dir), old, terms, node, &map).await?;
        share.begin(&draft.records(), self.force).await?;
        lock.write(&settings)?;
        draft.commit().await?;

        let token = varve_quorum::make_token(dir, TOKEN_LIFE)?.token;
        let others = if kept_authority {
            "Other nodes follow by themselves once they run. Start one that has lost its directory with:"
        } else {
            "The cluster has a new authority. Start each other node in an empty directory, with:"
        };
        let lines = [
            format!(
                "Began to recover a cluster of {}, with this as {node}.",
                count(map.nodes.len() as u64, "node")
            ),
            "Start this node with `varve up`. It serves once enough nodes have read their drives.".to_owned(),
            others.to_owned(),
            format!("  varve up --listen ADDRESS --drive PATH --join {token}"),
        ];
        let cluster_id = format!("{:016x}", map.cluster);
        output.show(&Begun { cluster_id, node: node.0, nodes: map.nodes.len(), token, kept_authority }, lines)
    }
}

/// The settings that put a node where the map last saw it.
fn last_place(client_address: &str, address: &str) -> Option<Settings> {
    let (mut settings, address) = (Settings::default(), address.parse::<SocketAddr>().ok()?);
    settings.listen = client_address.parse().ok()?;
    settings.cluster.listen = Some(address.ip()).filter(|ip| *ip != settings.listen);
    settings.cluster.port = address.port();
    Some(settings)
}
