//! The parsers, on seeded input made of the pieces that they treat specially.

use serde_json::Value;
use varve_bucket::Segment;
use varve_cluster::{KeyRecord, Map};
use varve_io::mix;

use crate::auth::{Caller, acl, credential, tempauth, tempurl};
use crate::listing::{Format, Page};
use crate::object::manifest::{self, Wanted};
use crate::target::{Query, Target};
use crate::text::{listed_time, quote};

const SEEDS: u64 = 3000;
const NAMES: &str = "a|é|/| |+|%|%2F|?|&|=|<|>|\"|\\|]]>|&amp;|\n|\r|..|😀";

/// One to eight of the pieces, which are separated by bars.
fn text(seed: u64, pieces: &str) -> String {
    let pieces: Vec<_> = pieces.split('|').collect();
    (0..=seed % 8).map(|index| pieces[mix(seed, index) as usize % pieces.len()]).collect()
}

#[test]
fn names_survive_a_url() {
    for name in (0..SEEDS).map(|seed| text(seed, NAMES)) {
        let target = Target::parse(&format!("/v1/AUTH_t/c/{}", quote(&name))).unwrap();
        assert_eq!((target.container.as_deref(), target.object.as_ref()), (Some("c"), Some(&name)));
        assert_eq!(
            Query::parse(Some(&format!("x&marker={}", quote(&name)))).unwrap().get("marker"),
            Some(&*name)
        );
    }
}

#[test]
fn any_path_that_is_accepted_has_sound_parts() {
    for path in (0..SEEDS).map(|seed| format!("/v1/AUTH_{}", text(seed, "a|a|/|/|%2F|%00|%ff|%"))) {
        let Ok(Target { account, container, object }) = Target::parse(&path) else { continue };
        assert!(container.is_some() || object.is_none(), "{path}");
        assert!(
            container.iter().chain([&account]).all(|name| !name.is_empty() && !name.contains(['/', '\0'])),
            "{path}"
        );
    }
}

#[test]
fn names_stay_text_in_listings() {
    for name in (0..SEEDS).map(|seed| text(seed, NAMES)) {
        let render = |format, name: &str| {
            let mut page = Page::new(format, ("container", "object"), name);
            page.add(name, &[("content_type", name.into())]);
            page.add_prefix(name);
            page.into_text()
        };
        let json: Value = serde_json::from_str(&render(Format::Json, &name)).unwrap();
        assert_eq!([&json[0]["name"], &json[0]["content_type"], &json[1]["subdir"]], [&name; 3]);
        let markup =
            |name| render(Format::Xml(""), name).matches(['<', '>', '"', '\r', '\n']).collect::<String>();
        assert_eq!(markup(&name), markup("plain"));
    }
    assert_eq!(listed_time(1_000_000_000_000), "2001-09-09T01:46:40.000000");
}

#[test]
fn an_acl_is_cleaned_once_and_lets_strangers_in_only_if_it_is_public() {
    let stranger = Caller::Key(KeyRecord { tenant: "far".into(), name: "t".into(), ..KeyRecord::default() });
    for list in (0..10 * SEEDS).map(|seed| text(seed, ".r:|.referrer:|.rlistings|*|*|-|.|,|,|:| |t|a.test")) {
        let Ok(clean) = acl::clean(&list, false) else { continue };
        assert_eq!(acl::clean(&clean, false).unwrap(), clean, "{list}");
        let admits = acl::names(&clean, &stranger, true)
            || acl::admits_referrer(&clean, Some("http://t.a.test/"), false);
        assert!(!admits || acl::is_public(&clean), "{list}");
        assert!(
            !acl::names(&clean, &stranger, false) && !acl::names(&clean, &Caller::Anonymous, true),
            "{list}"
        );
    }
}

#[test]
fn a_token_holds_only_as_it_was_issued() {
    let key = KeyRecord {
        access_key: "A.b".into(),
        secret_key: "new".into(),
        old_secret_key: "old".into(),
        old_secret_until_unix: 50,
        ..KeyRecord::default()
    };
    let (new, old) = (tempauth::issue(&key, "new", 100), tempauth::issue(&key, "old", 100));
    let map = Map { keys: vec![key], ..Map::default() };
    let holds = |token: &str, now_unix| tempauth::verify(&map, token, now_unix).is_some();
    assert_eq!(
        [holds(&new, 99), holds(&new, 100), holds(&old, 49), holds(&old, 50)],
        [true, false, true, false]
    );
    for seed in 0..SEEDS {
        let (mut forged, at) = (new.clone(), mix(seed, 99) as usize % new.len());
        forged.replace_range(at..at + (seed / 8 % 2) as usize, &text(seed, "|.|0|9|A|+|=|é"));
        assert_eq!(holds(&forged, 0), forged == new, "{forged}");
    }
}

#[test]
fn a_manifest_reads_back_as_it_was_written() {
    for seed in 0..SEEDS {
        let (offset_bytes, length_bytes) = (seed % 3, 1 + seed % 8);
        let (bucket, name, etag) = ("c".to_owned(), text(seed, NAMES), text(seed + 1, NAMES));
        let stored = Segment {
            bucket,
            name,
            etag,
            size_bytes: 8 + offset_bytes,
            offset_bytes,
            length_bytes,
            ..Segment::default()
        };
        let segments = [stored, Segment { data: Some(text(seed, NAMES).into()), ..Segment::default() }];
        let written = manifest::render(&segments, true);
        assert_eq!(manifest::parse(written.as_bytes()).unwrap(), segments.map(Wanted::from));
        let mut damaged = written.into_bytes();
        let at = mix(seed, 99) as usize % damaged.len();
        damaged.splice(at..=at, text(seed, "|\"|{|[|,|:|-1|null|1e99").into_bytes());
        assert!(manifest::parse(&damaged).err().is_none_or(|refusal| refusal.status == 400));
    }
}

#[test]
fn other_parsers_take_any_text() {
    for seed in 0..SEEDS {
        Format::accepted(Some(&text(seed, "text/|*|/|xml|;|q=|0.5|NaN|,|é")));
        tempurl::parse_signature(&text(seed, "sha1|sha512|:|=|+|AAAA|0123456789|é"));
        assert!(credential::parse(&text(seed, "OS_USERNAME|export |=|\"|'|\n|é")).is_err());
    }
    assert_eq!(Format::accepted(Some("*/*, application/json")), Some(Format::Json));
    assert_eq!(Format::accepted(Some("application/json;q=0.2, text/*;q=0.5")), Some(Format::Plain));
    assert_eq!(Format::accepted(Some("image/png, text/plain;q=0")), None);
}
