//! Breaks a safety rule on purpose, to show that the rule's test notices.
//!
//! Without the `sabotage` feature, [`broken`] is the constant `false`.

/// One way to break one of the rules in `ARCHITECTURE.md`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Rule 1: acknowledge an append when its first copy is durable.
    AckFirstCopy,
    /// Rule 2: write a frame's predecessor sector again with each append.
    RewriteAckedSector,
    /// Rule 2: give all segments' frames and blocks the same salt, and ignore which segment they name.
    UnsaltedFrames,
    /// Rule 3: acknowledge frames whose append failed, and do not repeat them.
    DropFailedFrames,
    /// Rule 3: replay an abandoned segment past its sealed length.
    IgnoreSealedLength,
    /// Rule 3: use journal segments that are not on record.
    UnrecordedJournal,
    /// Rule 4: at takeover, read only one copy of the journal.
    FirstTail,
    /// Rule 4: at takeover, leave the tail on the copies that happen to have it.
    SkipReprotect,
    /// Rule 4: take damage below a durable point for a torn tail.
    DamageIsTornTail,
    /// Rule 5: drives accept an old owner's work.
    IgnoreFence,
    /// Rule 5: answer reads after the lease has ended.
    IgnoreLease,
    /// Rule 5: take a doubted lease away without waiting for it to run out.
    HastyEviction,
    /// Rule 5: take over a store whose owner has neither let go nor lost its lease.
    IgnoreHolder,
    /// Rule 6: commit blocks of a grant that has been revoked.
    CommitRevokedGrant,
    /// Rule 6: delete the pieces of a later epoch.
    DeleteLaterEpoch,
    /// Rule 6: delete segments before a published root condemns them.
    DeleteBeforePublish,
    /// Rule 7: free blocks that a snapshot still sees.
    FreeVisibleBlocks,
    /// Rule 7: deduplicate against a block whose key has been written since.
    KeepStalePrints,
    /// Rule 7: reuse a drive's space before its release is durable.
    ReuseBeforeRelease,
    /// Rule 8: let a fenced session write.
    IgnoreSessionFence,
    /// Rule 8: apply a request again when it is retried.
    ForgetRequests,
    /// Rule 8: let a gateway that has stalled resume its sessions.
    ResumeStalled,
    /// Rule 9: return blocks without checking them.
    SkipChecksum,
    /// Rule 9: rebuild a shard from others without checking them.
    TrustShards,
    /// Rule 10: keep roots off the drives.
    SkipNotes,
    /// Rule 10: act on cluster state that is older than the drives.
    TrustStaleState,
    /// Rule 11: let writes use up the reserves.
    NoReserve,
    /// Rule 12: never evict from the index cache.
    UnboundedCache,
    /// Rule 13: open drives of a newer format.
    IgnoreFormatVersion,
    /// Rule 13: serve nodes that are not in the map, or are of another generation.
    TrustStrangers,
}

#[cfg(feature = "sabotage")]
thread_local!(static FAULT: std::cell::Cell<Option<Fault>> = const { std::cell::Cell::new(None) });

/// Breaks a rule for the calling thread, or mends it again.
#[cfg(feature = "sabotage")]
pub fn set(fault: Option<Fault>) {
    FAULT.set(fault);
}

#[cfg(feature = "sabotage")]
#[inline]
pub fn broken(fault: Fault) -> bool {
    FAULT.get() == Some(fault)
}

#[cfg(not(feature = "sabotage"))]
#[inline(always)]
pub fn broken(_: Fault) -> bool {
    false
}
