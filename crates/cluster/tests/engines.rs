//! Every engine of the cluster state behaves alike.

use std::sync::Arc;
use varve_cluster::{Change, Embedded, Memory, Mishap, NameRecord, Records, Revision, State};
use varve_io::ErrorKind;

fn put(key: &str, expected: Revision, value: &[u8]) -> Change {
    Change { key: key.to_owned(), expected, value: Some(value.to_vec()) }
}

async fn conforms(state: &dyn State) {
    let absent = Revision::default();
    let first =
        state.commit(vec![put("a/2", absent, b"x"), put("a/1", absent, b"y"), put("b", absent, b"z")]).await;
    let first = first.unwrap().unwrap();
    let keys: Vec<_> = state.list("a/").await.unwrap().into_iter().map(|entry| entry.key).collect();
    assert_eq!(keys, ["a/1", "a/2"]);

    let half_stale = vec![put("b", first, b"new"), put("a/1", absent, b"new")];
    assert_eq!(state.commit(half_stale).await.unwrap(), None);
    assert_eq!(state.get("b").await.unwrap().unwrap().value, b"z");

    let deleted = state.commit(vec![Change { key: "b".to_owned(), expected: first, value: None }]).await;
    assert!(deleted.unwrap().unwrap() > first);
    assert_eq!(state.get("b").await.unwrap(), None);
    assert_eq!(state.list("").await.unwrap().len(), 2);
}

#[tokio::test]
async fn memory_conforms() {
    conforms(&Memory::default()).await;
}

#[tokio::test]
async fn embedded_conforms_and_keeps_its_state() {
    let dir = tempfile::tempdir().unwrap();
    let state = Embedded::open(dir.path()).unwrap();
    conforms(&state).await;
    assert_eq!(Embedded::open(dir.path()).err().unwrap().kind, ErrorKind::Conflict);
    drop(state);
    assert_eq!(Embedded::open(dir.path()).unwrap().get("a/1").await.unwrap().unwrap().value, b"y");

    assert_eq!(Embedded::start_over(dir.path()).unwrap().get("a/1").await.unwrap(), None);
    assert!(dir.path().join("state.redb.old-1").exists());
}

#[tokio::test]
async fn a_swap_survives_a_lost_reply_and_notices_a_rival() {
    let state = Arc::new(Memory::default());
    state.plan(Mishap::ReplyLost);
    let records = Records(state);
    let revision = records
        .swap("v", Revision::default(), Some(&NameRecord { store: 1, stamp: 0, kind: 0 }))
        .await
        .unwrap();
    assert_eq!(records.get::<NameRecord>("v").await.unwrap().unwrap().revision, revision);
    let rival =
        records.swap("v", Revision::default(), Some(&NameRecord { store: 2, stamp: 0, kind: 0 })).await;
    assert_eq!(rival.unwrap_err().kind, ErrorKind::Conflict);
}

#[tokio::test]
async fn a_record_of_a_newer_format_is_refused() {
    let records = Records(Arc::new(Memory::default()));
    records
        .0
        .commit(vec![put("name/v", Revision::default(), &[varve_cluster::NEWEST_FORMAT + 1])])
        .await
        .unwrap();
    assert!(records.get::<NameRecord>("v").await.unwrap_err().message.contains("upgrade Varve"));
}
