//! How imports, streams and mirrors stand, and what is wrong with them.

use crate::health::{Problem, Severity};
use crate::watch::now_unix;
use crate::wire;
use crate::words::{interval, roughly};
use std::time::Duration;
use varve_node::{CopyStanding, MirrorRole, Node, NodeId};

const BLOCK_BYTES: u64 = 4096;
/// The status does not wait for a cluster that cannot say.
const PATIENCE: Duration = Duration::from_secs(2);
/// A mirror lags when it is behind by two intervals and this.
const LAG_MARGIN_SECONDS: u64 = 300;

pub fn import(node: &Node, standing: &CopyStanding) -> Option<wire::Import> {
    let import = standing.import.as_ref()?;
    Some(wire::Import {
        name: standing.name.clone(),
        source: import.source.clone(),
        node: node.map().node(NodeId(import.node)).map(|found| found.name.clone()).unwrap_or_default(),
        done_bytes: (import.next_block * BLOCK_BYTES).min(import.size_bytes),
        total_bytes: import.size_bytes,
        bytes_per_second: Some(import.bytes_per_second).filter(|rate| *rate > 0),
        trouble: standing.news.trouble.clone(),
    })
}

pub fn mirror(
    CopyStanding { name, kind, mirror, mirrored, news, snapshots, .. }: &CopyStanding,
) -> Option<wire::Mirror> {
    let mirror = mirror.as_ref()?;
    let (is_sender, current_unix) = (
        mirror.role() != MirrorRole::Replica,
        mirrored.as_ref().map(|last| news.current_unix.unwrap_or(last.created_unix)),
    );
    Some(wire::Mirror {
        name: name.clone(),
        kind: *kind,
        role: mirror.role(),
        peer: mirror.peer.clone(),
        peer_dataset: mirror.far_name.clone(),
        every_seconds: mirror.every_seconds,
        snapshot: mirrored.as_ref().map(|last| last.name.clone()),
        lag_seconds: current_unix.map(|current| now_unix().saturating_sub(current)),
        sent_bytes: news.sent_bytes,
        diverged: is_sender && news.is_split,
        trouble: news.trouble.clone().filter(|_| is_sender),
        kept_snapshots: snapshots
            .iter()
            .filter(|found| mirror.kept.contains(&found.stamp))
            .map(|found| found.name.clone())
            .collect(),
    })
}

#[derive(Default)]
pub struct Copies {
    pub mirrors: Vec<wire::Mirror>,
    pub imports: Vec<wire::Import>,
    /// The datasets that are receiving a stream which is no mirror's.
    receiving: Vec<String>,
}

fn problem(code: &str, severity: Severity, message: String, advice: String) -> Problem {
    Problem { code: code.to_owned(), severity, message, advice }
}

fn mirror_problem(
    wire::Mirror { name, peer, role, trouble, diverged, lag_seconds, every_seconds, .. }: &wire::Mirror,
) -> Option<Problem> {
    let lag =
        lag_seconds.filter(|lag| *lag > every_seconds.saturating_mul(2).saturating_add(LAG_MARGIN_SECONDS));
    Some(match (trouble, lag) {
        _ if *diverged => problem(
            "mirror_diverged",
            Severity::Warning,
            format!("{name} is a primary both here and at the peer {peer}, so the two have diverged. Nothing is mirrored."),
            "Run `varve mirror rejoin` on the side that is to follow the other. Its own changes are kept in a snapshot.".to_owned(),
        ),
        (Some(trouble), _) if *role == MirrorRole::Yielding => problem(
            "mirror_switch_stuck",
            Severity::Critical,
            format!("{name} takes no writes, as its switch to the peer {peer} is not done: {trouble}."),
            format!("It goes on by itself once that is mended. `varve mirror promote {name}` calls it off."),
        ),
        (Some(trouble), _) => problem(
            "mirror_failing",
            Severity::Warning,
            format!("The mirror of {name} fails: {trouble}."),
            format!("It is tried again every few seconds. `varve mirror delete {name}` ends it."),
        ),
        (None, Some(lag)) => problem(
            "mirror_lagging",
            Severity::Warning,
            format!("The mirror of {name} is {} behind, and should be renewed every {}.", roughly(lag), interval(*every_seconds)),
            format!("Look at the peer {peer} and the network to it. If the primary is lost, run `varve mirror promote` on the replica."),
        ),
        (None, None) => return None,
    })
}

impl Copies {
    pub async fn gather(node: &Node) -> Self {
        let all = tokio::time::timeout(PATIENCE, node.copies(false))
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default();
        Self {
            mirrors: all.iter().filter_map(mirror).collect(),
            imports: all.iter().filter_map(|found| import(node, found)).collect(),
            receiving: all
                .into_iter()
                .filter(|found| found.held.is_some() && found.mirror.is_none())
                .map(|found| found.name)
                .collect(),
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let stalled = self.imports.iter().filter_map(|wire::Import { name, trouble, .. }| {
            let message = format!("The import of {name} stands still: {}. Without the source, reads of what is not yet copied fail.", trouble.as_ref()?);
            let advice = format!("It goes on by itself once that is mended. If the source has moved, run `varve import set {name} --source SOURCE`.");
            Some(problem("import_stalled", Severity::Critical, message, advice))
        });
        let receiving = self.receiving.iter().map(|name| {
            let advice = format!(
                "If that has been broken off, run it again, or undo it with `varve receive {name} --abort`."
            );
            problem(
                "receiving",
                Severity::Notice,
                format!("{name} takes no writes while it receives a stream."),
                advice,
            )
        });
        self.mirrors.iter().filter_map(mirror_problem).chain(stalled).chain(receiving)
    }
}
