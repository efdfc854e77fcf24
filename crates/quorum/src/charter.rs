//! `cluster.json`: what makes a directory a node of a cluster.
//!
//! Invariant: writing it for the first time is the one step that founds or joins. Before it the
//! directory is a single machine's; after it the embedded state is never started on again.

use crate::external::External;
use crate::site::{file_error, write_secret};
use crate::view::View;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::path::Path;
use std::sync::Arc;
use varve_cluster::{Map, NodeId, Records};
use varve_io::{Error, Result, error, fail};
use varve_trust::{Authority, Token};

const FILE: &str = "cluster.json";
const VERSION: u64 = 1;

/// What is chosen when a cluster is made.
#[derive(Clone)]
pub struct Terms {
    pub encrypts: bool,
    pub external: Option<External>,
}

/// It has no `Debug`, so that the authority's key cannot slip into a log.
#[derive(Clone, Serialize, Deserialize)]
pub struct Charter {
    pub(crate) node: NodeId,
    pub(crate) authority: Authority,
    pub(crate) encrypts: bool,
    /// The cluster has had a map, so a state without one has lost its data.
    pub(crate) formed: bool,
    /// The id of this node's etcd member.
    pub(crate) seat: Option<u64>,
    pub(crate) view: View,
}

fn removed(node: NodeId) -> Error {
    error!(
        Conflict,
        "{node} has been removed from the cluster; to add the machine again, join with an empty --dir"
    )
}

impl Charter {
    /// `None` for a single machine. Fails with `Conflict` if the node has been removed.
    pub fn read(dir: &Path) -> Result<Option<Charter>> {
        let path = dir.join(FILE);
        let bytes = match std::fs::read(&path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            outcome => outcome.map_err(file_error(&path))?,
        };
        // serde's messages may quote the file, which holds keys.
        let damaged = || {
            let advice = "with an empty --dir and this node's drives, join again or run `varve recover`";
            error!(Damaged, "{} is damaged; {advice}", path.display())
        };
        let fields: Value = serde_json::from_slice(&bytes).map_err(|_| damaged())?;
        match fields["version"].as_u64().ok_or_else(damaged)? {
            ..=VERSION => {}
            newer => fail!(
                Invalid,
                "{} has format version {newer}, from a newer Varve; this one reads up to {VERSION}, so upgrade it",
                path.display()
            ),
        }
        if let Ok(node) = NodeId::deserialize(&fields["removed"]) {
            return Err(removed(node));
        }
        serde_json::from_slice(&bytes).map(Some).map_err(|_| damaged())
    }

    pub(crate) fn text(&self) -> String {
        let mut fields = json!(self);
        fields["version"] = VERSION.into();
        format!("{fields:#}\n")
    }

    pub(crate) fn write_text(dir: &Path, text: &str) -> Result<()> {
        write_secret(&dir.join(FILE), text)
    }

    /// Drops the keys, and leaves a file that keeps the directory from being started again.
    pub(crate) fn revoke(dir: &Path, node: NodeId) -> Result<()> {
        Self::write_text(dir, &format!("{:#}\n", json!({ "version": VERSION, "removed": node })))
    }

    pub fn node(&self) -> NodeId {
        self.node
    }

    /// Whether the cluster got as far as having a map. If not, it holds nothing that is worth keeping.
    pub fn is_formed(&self) -> bool {
        self.formed
    }

    pub fn terms(&self) -> Terms {
        Terms { encrypts: self.encrypts, external: self.view.external.clone() }
    }

    pub fn made(&self, token: &Token) -> Result<bool> {
        token.is_of(&self.authority)
    }

    /// For new URLs or renewed certificates of the same etcd. They are tried before they are kept.
    pub async fn set_external(&mut self, external: External) -> Result<()> {
        let Some(old) = &mut self.view.external else {
            fail!(
                Conflict,
                "this cluster runs its own etcd; leave out --etcd, or move it with `varve recover --etcd`"
            );
        };
        if old.prefix != external.prefix {
            fail!(Conflict, "this cluster's keys are under {}; leave out --etcd-prefix", old.prefix);
        }
        if *old != external {
            let records = Records(Arc::new(external.state(self.view.founding)?));
            if records.get::<Map>("").await?.is_none() && self.formed {
                fail!(Conflict, "the etcd given does not hold this cluster's state; leave out --etcd");
            }
        }
        *old = external;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use varve_io::ErrorKind;

    #[test]
    fn a_file_that_cannot_be_used_is_never_taken_for_a_single_machine() {
        let scratch = tempfile::tempdir().unwrap();
        let read = || Charter::read(scratch.path()).map(|found| found.is_some()).map_err(|error| error.kind);
        assert_eq!(read(), Ok(false));
        for text in ["", "[]", "{}", r#"{"version": 1}"#, r#"{"version": 1, "node": 2, "authority": "#] {
            Charter::write_text(scratch.path(), text).unwrap();
            assert_eq!(read(), Err(ErrorKind::Damaged), "{text}");
        }
        Charter::write_text(scratch.path(), r#"{"version": 2}"#).unwrap();
        assert_eq!(read(), Err(ErrorKind::Invalid));
        Charter::revoke(scratch.path(), NodeId(2)).unwrap();
        assert_eq!(read(), Err(ErrorKind::Conflict));
    }
}
