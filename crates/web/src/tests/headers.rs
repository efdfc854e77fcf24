use varve_io::mix;

use crate::conditions::{Conditions, Verdict, format_date};
use crate::range::{Selection, parse, parse_all};

#[test]
fn ranges_follow_the_standard() {
    for (header, expected) in [
        ("bytes=0-0", Selection::Part(0..1)),
        ("bytes=4-", Selection::Part(4..10)),
        ("bytes=-3", Selection::Part(7..10)),
        ("bytes=-30", Selection::Part(0..10)),
        ("bytes=9-99999999999999999999999", Selection::Part(9..10)),
        ("bytes=10-", Selection::Unsatisfiable),
        ("bytes=-0", Selection::Unsatisfiable),
        ("bytes=5-4", Selection::Whole),
        ("bytes=0-1,3-4", Selection::Whole),
        ("bytes=+1-2", Selection::Whole),
        ("lines=1-2", Selection::Whole),
    ] {
        assert_eq!(parse(header, 10), expected, "{header}");
    }
    assert_eq!(parse_all("bytes=8-, 20-30,0-1", 10), Some(vec![8..10, 0..2]));
}

#[test]
fn any_range_that_is_accepted_lies_in_the_object() {
    let words = ["-", "-", ",", " ", "0", "7", "12", "18446744073709551615", "é"];
    for seed in 0..20_000 {
        let word = |index| words[mix(seed, index) as usize % words.len()];
        let header = format!("bytes={}", (0..seed % 8).map(word).collect::<String>());
        let size_bytes = [0, 1, 10, u64::MAX][mix(seed, 99) as usize % 4];
        let all = parse_all(&header, size_bytes);
        assert!(
            all.iter().flatten().all(|range| range.start < range.end && range.end <= size_bytes),
            "{header}"
        );
        if let Selection::Part(range) = parse(&header, size_bytes) {
            assert_eq!(all, Some(vec![range]), "{header}");
        }
    }
}

#[test]
fn tags_overrule_dates() {
    let (before, then) = (format_date(999), format_date(1000));
    let check = |headers: [&str; 4]| {
        let [if_match, if_unmodified_since, if_none_match, if_modified_since] =
            headers.map(|value| (!value.is_empty()).then_some(value.as_bytes()));
        Conditions { if_match, if_none_match, if_modified_since, if_unmodified_since }.check("tag", 1000)
    };
    assert_eq!(check(["\"x\", \"tag\"", &before, "", ""]), Verdict::Proceed);
    assert_eq!(check(["W/\"tag\"", "", "", ""]), Verdict::Failed);
    assert_eq!(check(["", &before, "*", ""]), Verdict::Failed);
    assert_eq!(check(["", &then, "W/\"tag\"", &before]), Verdict::NotModified);
    assert_eq!(check(["", "", "x", &then]), Verdict::Proceed);
    assert_eq!(check(["", "", "", &then]), Verdict::NotModified);
    assert_eq!(check(["", "soon", "", "soon"]), Verdict::Proceed);
}
