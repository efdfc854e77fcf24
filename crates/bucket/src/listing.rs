//! What a listing asks for, and what it gives.

use crate::object::{Object, UploadId, VersionId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub enum Scope {
    /// The current version of each name that is not deleted.
    #[default]
    Objects,
    /// Versions and markers, the newest of each name first. With `after`, it starts within that name.
    Versions {
        after: Option<VersionId>,
    },
    Uploads {
        after: Option<UploadId>,
    },
}

/// Names are in the order of their bytes. An empty string sets no bound.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Query {
    pub scope: Scope,
    pub prefix: String,
    pub delimiter: String,
    /// Only names and common prefixes above this are listed.
    pub after: String,
    /// And only names below this.
    pub before: String,
    pub limit: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Entry {
    /// Its description has no headers, metadata, tags or ACL.
    Object { name: String, object: Box<Object>, is_latest: bool },
    /// Stands for all the names that start with it. It ends with the delimiter.
    Prefix(String),
}

impl Entry {
    pub fn name(&self) -> &str {
        match self {
            Self::Object { name, .. } | Self::Prefix(name) => name,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Listing {
    /// As many as the limit, unless there are no more.
    pub entries: Vec<Entry>,
    pub is_truncated: bool,
}
