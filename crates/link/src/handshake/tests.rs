use super::*;
use proptest::prelude::*;
use tokio::net::TcpListener;

const SECRET: &[u8] = &[7; 32];
const WELCOME: Welcome = Welcome { node: NodeId(3), read_only: true };

type Called = io::Result<Result<(Welcome, Channel), Rebuff>>;

/// A mount with [`SECRET`] calls, and `node` answers.
async fn meet<T>(node: impl AsyncFnOnce(Visitor) -> T) -> (Called, T) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let token = Token { share: "s".into(), key: "k".into(), secret: SECRET.into(), addresses: vec![address] };
    let preamble = Preamble { lane: Lane::Bulk, core: 5 };
    let calling = async { call(TcpStream::connect(address).await?, &connector(), preamble, &token).await };
    let answering = async {
        let mut socket = listener.accept().await.unwrap().0;
        assert_eq!(Preamble::answer(&mut socket).await.unwrap(), preamble);
        node(Visitor::hear(socket, &acceptor().unwrap()).await.unwrap()).await
    };
    tokio::join!(calling, answering)
}

#[tokio::test]
async fn both_ends_agree_on_the_guard() {
    for (is_local, encrypts, is_summed) in [(true, true, false), (false, true, false), (false, false, true)] {
        let (called, mut node) = meet(async |mut visitor: Visitor| {
            assert!(visitor.knows(SECRET) && !visitor.knows(&[8; 32]));
            visitor.hello.is_local = is_local;
            visitor.welcome(WELCOME, SECRET, encrypts).await.unwrap()
        })
        .await;
        let (welcome, mut mount) = called.unwrap().unwrap();
        assert_eq!((welcome, mount.is_summed, node.is_summed), (WELCOME, is_summed, is_summed));
        mount.stream.write_u32(9).await.unwrap();
        mount.stream.flush().await.unwrap();
        assert_eq!(node.stream.read_u32().await.unwrap(), 9);
    }
}

#[tokio::test]
async fn a_node_without_the_secret_is_not_believed() {
    let (guessed, _) = meet(async |visitor: Visitor| visitor.welcome(WELCOME, &[8; 32], false).await).await;
    let (echoed, _) = meet(async |mut visitor: Visitor| {
        visitor.session.send(encode(&Verdict::Ok((WELCOME, Guard::Nothing, visitor.hello.proof)))).await
    })
    .await;
    for called in [guessed, echoed] {
        assert!(called.err().unwrap().to_string().contains("cannot prove"));
    }
}

#[tokio::test]
async fn a_proof_holds_only_in_its_own_session() {
    let (_, proof) = meet(async |visitor: Visitor| visitor.hello.proof).await;
    let (called, ()) = meet(async |mut visitor: Visitor| {
        visitor.hello.proof = proof;
        assert!(!visitor.knows(SECRET));
        visitor.rebuff(Rebuff::Refused).await.unwrap();
    })
    .await;
    assert_eq!(called.unwrap().err(), Some(Rebuff::Refused));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_preamble_has_one_spelling(lane in 0..3usize, core: u32, at in 0..PREAMBLE_BYTES, byte: u8) {
        let preamble = Preamble { lane: Lane::ALL[lane], core };
        let mut bytes: [u8; PREAMBLE_BYTES] = preamble.encode().try_into().unwrap();
        prop_assert_eq!(Preamble::decode(bytes).unwrap(), preamble);
        bytes[at] = byte;
        prop_assert!(Preamble::decode(bytes).map_or(true, |read| read.encode() == bytes));
    }
}
