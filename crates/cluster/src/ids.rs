//! Names. None is ever reused.

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $word:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub struct $name(pub u32);

        impl std::fmt::Display for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(out, "{} {}", $word, self.0)
            }
        }
    };
}

id!(
    /// Names one drive for life. A wiped drive is a new drive.
    DriveId,
    "drive"
);
id!(
    /// Starts at 1.
    NodeId,
    "node"
);
id!(PoolId, "pool");
id!(
    /// Starts at 1.
    StoreId,
    "store"
);
id!(
    /// One owner's term over a store. Each new owner raises it.
    Epoch,
    "epoch"
);
